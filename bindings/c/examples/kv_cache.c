/* Moves a paged KV cache from two prefill processes to a decode process, cancels a request to one that
 * hangs, and replaces it. With `gpu`, the caches are in GPU memory. On a host without EFA:
 *
 *     cc -o kv_cache kv_cache.c support.c $(pkg-config --cflags --libs multirail) -ldl
 *     FI_PROVIDER=tcp FI_TCP_IFACE=lo ./kv_cache [gpu]
 */
#include <multirail.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support.h"

enum { PAGES = 64, PAGE_BYTES = 16 << 10, REQUEST_PAGES = PAGES / 2 };

static multirail_agent *agent;
static multirail_region *cache;
static char *tensor;

static void check(multirail_status status)
{
    if (status != MULTIRAIL_OK)
        fail(multirail_last_error());
}

/* No two pages are alike. */
static const void *contents(unsigned seed, size_t page)
{
    static uint32_t words[PAGE_BYTES / 4];
    for (uint32_t word = 0; word < PAGE_BYTES / 4; word++)
        words[word] = (seed * PAGES + page) << 16 | word;
    return words;
}

/* Waits for a transfer, and frees it. */
static multirail_status finish(multirail_transfer *transfer)
{
    multirail_status status = multirail_transfer_wait(transfer, MULTIRAIL_NO_TIMEOUT);
    multirail_transfer_free(transfer);
    return status;
}

static void prefill(const char *name, unsigned seed)
{
    char buffer[256];
    multirail_bytes descriptor, request;
    multirail_peer *decode;
    multirail_transfer *hello;
    multirail_notification *done;

    for (size_t page = 0; page < PAGES; page++)
        tensor_write(tensor + page * PAGE_BYTES, contents(seed, page), PAGE_BYTES);
    /* An address travels by any means, here a pipe. The rest can go as notifications. */
    multirail_bytes address = {buffer, fread(buffer, 1, sizeof buffer, stdin)};
    check(multirail_peer_add(agent, address, &decode));
    check(multirail_region_descriptor(cache, &descriptor));
    check(multirail_peer_notify(decode, descriptor, &hello));
    check(finish(hello));
    for (;;) {
        check(multirail_notification_wait(agent, MULTIRAIL_NO_TIMEOUT, &done));
        check(multirail_notification_bytes(done, &request));
        printf("%s may free the pages of %.*s\n", name, (int)request.len, (const char *)request.data);
        fflush(stdout);
        multirail_notification_free(done);
    }
}

/* What decode knows of a prefill process. */
struct prefill {
    multirail_peer *peer;
    multirail_remote_region *cache;
    int process;
    unsigned seed;
};

static struct prefill start_prefill(const char *name, unsigned seed)
{
    struct prefill it = {.seed = seed};
    multirail_bytes address, descriptor;
    multirail_notification *hello;

    check(multirail_agent_address(agent, &address));
    it.process = worker_start(name, seed, address.data, address.len);
    check(multirail_notification_wait(agent, MULTIRAIL_NO_TIMEOUT, &hello));
    check(multirail_notification_address(hello, &address));
    check(multirail_notification_bytes(hello, &descriptor));
    check(multirail_peer_add(agent, address, &it.peer));
    check(multirail_peer_region(it.peer, descriptor, &it.cache));
    multirail_notification_free(hello);
    return it;
}

static void kill_prefill(struct prefill it)
{
    worker_kill(it.process);
    multirail_remote_region_free(it.cache);
    multirail_peer_free(it.peer);
}

/* Starts to read `theirs` into `ours`. The prefill process is notified once all have arrived. */
static multirail_transfer *fetch(struct prefill from, const char *id, const size_t *ours, const size_t *theirs)
{
    multirail_batch *batch;
    multirail_transfer *transfer;

    check(multirail_batch_new(&batch));
    check(multirail_batch_pages(batch, cache, ours, from.cache, theirs, REQUEST_PAGES));
    check(multirail_batch_notify(batch, (multirail_bytes){id, strlen(id)}));
    check(multirail_peer_read(from.peer, batch, &transfer));
    multirail_batch_free(batch);
    return transfer;
}

static void check_pages(const size_t *ours, struct prefill from, const size_t *theirs)
{
    char page[PAGE_BYTES];
    for (size_t i = 0; i < REQUEST_PAGES; i++) {
        tensor_read(page, tensor + ours[i] * PAGE_BYTES, PAGE_BYTES);
        if (memcmp(page, contents(from.seed, theirs[i]), PAGE_BYTES) != 0)
            fail("a page is wrong");
    }
}

static void decode(void)
{
    struct prefill first = start_prefill("prefill-0", 1);
    struct prefill second = start_prefill("prefill-1", 2);

    /* Each request's pages are scattered at both ends. */
    size_t theirs[REQUEST_PAGES], even[REQUEST_PAGES], odd[REQUEST_PAGES];
    for (size_t i = 0; i < REQUEST_PAGES; i++)
        theirs[i] = i * 7 % PAGES, even[i] = 2 * i, odd[i] = 2 * i + 1;
    multirail_transfer *one = fetch(first, "request 1", even, theirs);
    multirail_transfer *two = fetch(second, "request 2", odd, theirs);
    check(finish(one));
    check(finish(two));
    check_pages(even, first, theirs);
    check_pages(odd, second, theirs);

    /* A cancelled request gives its pages back even if the peer hangs, and the other peer carries on. */
    worker_freeze(second.process);
    multirail_transfer *stuck = fetch(second, "request 3", odd, theirs);
    check(multirail_transfer_cancel(stuck));
    if (finish(stuck) != MULTIRAIL_ERROR_CANCELLED)
        fail("the request was not cancelled");
    check(finish(fetch(first, "request 4", odd, theirs)));
    check_pages(odd, first, theirs);

    /* A new process of the same name takes the place of a dead one. */
    kill_prefill(second);
    second = start_prefill("prefill-1", 3);
    check(finish(fetch(second, "request 5", even, theirs)));
    check_pages(even, second, theirs);
    check_pages(odd, first, theirs);
    puts("decode has checked every page");
    kill_prefill(first);
    kill_prefill(second);
}

int main(int argc, char **argv)
{
    /* A prefill process is this program again, with a name and a seed for its pages. */
    unsigned seed;
    const char *name = worker_role(argv, &seed);
    multirail_runtime *runtime;

    check(multirail_runtime_open(&runtime));
    check(multirail_agent_open(runtime, 0, name ? name : "decode", &agent));
    tensor = tensor_new(PAGES * PAGE_BYTES, argc > 1 && strcmp(argv[1], "gpu") == 0);
    check(multirail_region_register(agent, tensor, PAGES * PAGE_BYTES, PAGE_BYTES, &cache));
    if (name)
        prefill(name, seed);
    else
        decode();
    multirail_region_free(cache);
    multirail_agent_free(agent);
    multirail_runtime_free(runtime);
    return 0;
}
