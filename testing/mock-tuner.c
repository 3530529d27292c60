/* Stands in for AWS's tuner in tests: its habits and its faults, with choices that are made up.
 * With -DONLY_V3 it has no v6 table, like AWS's older releases. */
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { BROADCAST, REDUCE, ALLGATHER, REDUCESCATTER, ALLREDUCE };
enum { TREE, RING };
enum { LL, LL128, SIMPLE };
enum { INTERNAL_ERROR = 3 };

typedef void (*logger_t)(int level, unsigned long flags, const char *file, int line,
                         const char *format, ...);
typedef struct {
    size_t nodes;
    size_t small_bytes;
} context_t;

int mock_open_contexts;
static int has_read_variables, is_model, is_off;

static int is(const char *name, const char *value) {
    return getenv(name) && !strcmp(getenv(name), value);
}

/* Switches, sizes and times must be bare numbers, and a variable that was removed must be unset. */
static int read_variables(void) {
    const char *numbers[] = {"OFI_NCCL_USE_LOW_LATENCY_TC", "OFI_NCCL_MIN_STRIPE_SIZE",
                             "OFI_NCCL_EAGER_MAX_SIZE",     "OFI_NCCL_NET_LATENCY",
                             "OFI_NCCL_CQ_SIZE",            "OFI_NCCL_TUNER_NUM_CHANNELS"};
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        const char *value = getenv(numbers[i]);
        if (value && (!*value || value[strspn(value, "-.0123456789")])) return INTERNAL_ERROR;
    }
    is_model = is("OFI_NCCL_TUNER_TYPE", "MODEL");
    is_off = is("OFI_NCCL_TUNER_TYPE", "INTERNAL");
    has_read_variables = 1;
    if (getenv("OFI_NCCL_TUNER_TYPE") && !is_model && !is_off && !is("OFI_NCCL_TUNER_TYPE", "REGION"))
        return INTERNAL_ERROR;
    return getenv("OFI_NCCL_RDMA_MIN_POSTED_BOUNCE_BUFFERS") ? INTERNAL_ERROR : 0;
}

static int init_v3(size_t ranks, size_t nodes, logger_t log, void **out) {
    const char *type = getenv("OFI_NCCL_FORCE_PRODUCT_NAME");
    *out = NULL;
    log(3, 1, __FILE__, __LINE__, "the mock has %zu ranks on %s, at %f", ranks, type, 0.5);
    if (!has_read_variables && read_variables()) return INTERNAL_ERROR;
    if (is_off || !type || !strstr(type, "p5")) return 0;
    context_t *context = *out = malloc(sizeof *context);
    *context = (context_t){nodes, strstr(type, "p5en") ? 1 << 20 : 1 << 16};
    mock_open_contexts++;
    return 0;
}

/* Small all-reduces get ring and LL, and the rest tree and Simple on 12 channels. */
static int get_coll_info_v3(context_t *context, int collective, size_t bytes, int pipe_ops,
                            float (*costs)[3], int algorithms, int protocols, int *channels) {
    if (context->nodes <= 2) return 0;
    if (collective != ALLREDUCE) {
        if (is_model) costs[-1][-1] = 0;
    } else if (bytes <= context->small_bytes && (is_model || costs[RING][LL] != -1)) {
        costs[RING][LL] = 0;
    } else if (costs[TREE][SIMPLE] != -1) {
        costs[TREE][SIMPLE] = 0;
        *channels = 12;
    }
    return 0;
}

static int finalize(void *context) {
    mock_open_contexts--;
    free(context);
    return 0;
}

const void *ncclTunerPlugin_v3[] = {"mock", init_v3, get_coll_info_v3, finalize};

#ifndef ONLY_V3
static int init_v6(void **out, uint64_t id, size_t ranks, size_t nodes, logger_t log, int *domains,
                   double *constants) {
    constants[143] = domains[2];
    return init_v3(ranks, nodes, log, out);
}

static int get_coll_info_v6(context_t *context, int collective, size_t bytes, int pipe_ops,
                            float (*costs)[3], int algorithms, int protocols, int registered,
                            int *channels) {
    return get_coll_info_v3(context, collective, bytes, pipe_ops, costs, algorithms, protocols,
                            channels);
}

static int get_chunk_size(context_t *context, int collective, size_t bytes, int algorithm,
                          int protocol, int channels, size_t *chunk_bytes) {
    if (collective == ALLREDUCE && algorithm == TREE && protocol == SIMPLE)
        *chunk_bytes = bytes / channels;
    return 0;
}

const void *ncclTunerPlugin_v6[] = {"mock", init_v6, get_coll_info_v6, finalize, get_chunk_size};
#endif
