/* The C API between two agents of one process. scripts/check-c runs it. */
#define _GNU_SOURCE
#include <dirent.h>
#include <multirail.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { PAGE = 4096, PAGES = 64, LEN = PAGE * PAGES };

#define TRUE(condition) expect(__LINE__, !!(condition), 1, "")
#define OK(call) expect(__LINE__, call, MULTIRAIL_OK, "")
#define PENDING(call) expect(__LINE__, call, MULTIRAIL_PENDING, "")
#define FAILS(call, status, words) expect(__LINE__, call, MULTIRAIL_ERROR_##status, words)
#define NULL_IS(name, call) FAILS(call, ARGUMENT, "`" #name "` is NULL")
/* Repeats a `_test` only when the agent's descriptor says to, until it is no longer pending. */
#define POLL(agent, status, test)                                               \
    while (OK(multirail_agent_clear_fd(agent)), (status = test) == MULTIRAIL_PENDING) \
    TRUE(is_readable(agent, 60000))

static void expect(int line, int got, int wanted, const char *words)
{
    if (got == wanted && strstr(multirail_last_error(), words))
        return;
    fprintf(stderr, "api.c:%d: %d, not %d. The last error: %s\n", line, got, wanted, multirail_last_error());
    exit(1);
}

static const multirail_bytes NOTHING = {NULL, 0};

/* Each test gets these anew. `peer` and `remote` are `there` and `theirs`, as seen from `here`. */
static multirail_runtime *runtime;
static multirail_agent *here, *there;
static multirail_region *ours, *theirs;
static multirail_peer *peer;
static multirail_remote_region *remote;
static multirail_batch *batch;
static uint64_t our_words[LEN / 8], their_words[LEN / 8];

static void run(void (*test)(void))
{
    multirail_bytes bytes;

    for (size_t i = 0; i < LEN / 8; i++)
        our_words[i] = i + 1, their_words[i] = 0;
    OK(multirail_runtime_open(&runtime));
    OK(multirail_agent_open(runtime, 0, "here", &here));
    OK(multirail_agent_open(runtime, 0, "there", &there));
    OK(multirail_region_register(here, our_words, LEN, PAGE, &ours));
    OK(multirail_region_register(there, their_words, LEN, PAGE, &theirs));
    OK(multirail_agent_address(there, &bytes));
    OK(multirail_peer_add(here, bytes, &peer));
    OK(multirail_region_descriptor(theirs, &bytes));
    OK(multirail_peer_region(peer, bytes, &remote));
    OK(multirail_batch_new(&batch));
    test();
    /* Each handle is freed before those that were made from it. */
    multirail_runtime_free(runtime);
    multirail_agent_free(here);
    multirail_agent_free(there);
    multirail_peer_free(peer);
    multirail_region_free(ours);
    multirail_region_free(theirs);
    multirail_remote_region_free(remote);
    multirail_batch_free(batch);
}

static int is_readable(const multirail_agent *agent, int timeout_ms)
{
    struct pollfd entry = {.events = POLLIN};
    OK(multirail_agent_fd(agent, &entry.fd));
    return poll(&entry, 1, timeout_ms) == 1;
}

static multirail_transfer *start_write(void)
{
    multirail_transfer *transfer;
    OK(multirail_peer_write(peer, batch, &transfer));
    return transfer;
}

static multirail_status finish(multirail_transfer *transfer)
{
    multirail_status status = multirail_transfer_wait(transfer, MULTIRAIL_NO_TIMEOUT);
    TRUE(multirail_transfer_test(transfer) == status && multirail_transfer_test(transfer) == status);
    multirail_transfer_free(transfer);
    return status;
}

/* A peer that reads no notifications stands in for one that hangs. */
static void block_peer(void)
{
    static char bytes[MULTIRAIL_MAX_NOTIFICATION_BYTES];
    multirail_transfer *transfer;
    for (int i = 0; i < 500; i++) {
        OK(multirail_peer_notify(peer, (multirail_bytes){bytes, sizeof bytes}, &transfer));
        multirail_transfer_free(transfer);
    }
}

static void the_descriptor_wakes_for_notifications_and_transfers(void)
{
    size_t from[] = {0, 1, 9}, to[] = {40, 41, 3};
    multirail_notification *notification;
    multirail_status status;
    multirail_bytes bytes, address;
    const char *sender;

    PENDING(multirail_notification_wait(there, 5, &notification));
    TRUE(!notification && !is_readable(there, 0));
    /* An agent that only waits must come to rest. */
    do {
        OK(multirail_agent_clear_fd(there));
        PENDING(multirail_notification_test(there, &notification));
        TRUE(!notification);
    } while (is_readable(there, 0));

    OK(multirail_batch_pages(batch, ours, from, remote, to, 3));
    OK(multirail_batch_notify(batch, (multirail_bytes){"a\0b", 3}));
    multirail_transfer *transfer = start_write();
    TRUE(is_readable(there, 60000));
    POLL(there, status, multirail_notification_test(there, &notification));
    OK(status);
    for (int i = 0; i < 3; i++)
        TRUE(!memcmp((char *)our_words + from[i] * PAGE, (char *)their_words + to[i] * PAGE, PAGE));
    POLL(here, status, multirail_transfer_test(transfer));
    OK(finish(transfer));

    OK(multirail_notification_bytes(notification, &bytes));
    TRUE(bytes.len == 3 && !memcmp(bytes.data, "a\0b", 3));
    OK(multirail_notification_sender(notification, &sender));
    TRUE(!strcmp(sender, "here"));
    OK(multirail_notification_address(notification, &bytes));
    OK(multirail_agent_address(here, &address));
    TRUE(bytes.len == address.len && !memcmp(bytes.data, address.data, bytes.len));
    multirail_notification_free(notification);
}

static void the_descriptor_wakes_for_counters(void)
{
    multirail_status status;
    uint64_t value;

    OK(multirail_batch_range(batch, ours, 8, remote, 16, 8));
    OK(multirail_batch_signal(batch, remote, 0, 5));
    OK(multirail_counter_test(theirs, 0, 0));
    PENDING(multirail_counter_wait(theirs, 0, 1, 5));
    for (uint64_t total = 5; total <= 15; total += 5) {
        do {
            OK(multirail_agent_clear_fd(there));
            PENDING(multirail_counter_test(theirs, 0, total));
            PENDING(multirail_counter_test(theirs, 0, UINT64_MAX));
        } while (is_readable(there, 0));
        multirail_transfer_free(start_write());
        TRUE(is_readable(there, 60000));
        POLL(there, status, multirail_counter_test(theirs, 0, total));
        OK(status);
    }
    multirail_transfer_free(start_write());
    OK(multirail_counter_wait(theirs, 0, 16, MULTIRAIL_NO_TIMEOUT));
    OK(multirail_counter_value(theirs, 0, &value));
    TRUE(value == 20 && their_words[2] == 2 && their_words[3] == 0);
}

static void *wait_for_cancel(void *transfer)
{
    TRUE(!*multirail_last_error());
    FAILS(multirail_transfer_wait(transfer, MULTIRAIL_NO_TIMEOUT), CANCELLED, "cancelled");
    return NULL;
}

static void transfers_end_at_cancels_and_timeouts(void)
{
    multirail_status status;
    pthread_t waiter;

    block_peer();
    OK(multirail_batch_notify(batch, NOTHING));
    FAILS(multirail_batch_notify(batch, NOTHING), ARGUMENT, "already");
    multirail_transfer *waited = start_write(), *removed;
    TRUE(!pthread_create(&waiter, NULL, wait_for_cancel, waited));

    OK(multirail_peer_timeout(peer, 20));
    multirail_transfer *timed = start_write();
    OK(multirail_batch_timeout(batch, MULTIRAIL_NO_TIMEOUT));
    multirail_transfer *endless = start_write();
    POLL(here, status, multirail_transfer_test(timed));
    FAILS(finish(timed), TIMED_OUT, "20ms");
    OK(multirail_batch_timeout(batch, 30));
    FAILS(finish(start_write()), TIMED_OUT, "30ms");

    OK(multirail_transfer_cancel(waited));
    TRUE(!pthread_join(waiter, NULL));
    multirail_transfer_free(waited);
    PENDING(multirail_transfer_wait(endless, 5));
    PENDING(multirail_transfer_test(endless));
    OK(multirail_peer_cancel(peer));
    FAILS(finish(endless), CANCELLED, "cancelled");

    OK(multirail_batch_timeout(batch, MULTIRAIL_NO_TIMEOUT));
    OK(multirail_peer_timeout(peer, MULTIRAIL_NO_TIMEOUT));
    block_peer();
    removed = start_write();
    OK(multirail_peer_remove(here, "there"));
    FAILS(finish(removed), CANCELLED, "cancelled");
    FAILS(multirail_peer_remove(here, "there"), ARGUMENT, "no peer is called \"there\"");
}

static void a_freed_region_and_a_closed_peer_fail_transfers(void)
{
    OK(multirail_batch_range(batch, ours, 0, remote, 0, LEN));
    OK(finish(start_write()));
    multirail_region_free(theirs);
    theirs = NULL;
    FAILS(finish(start_write()), WITHDRAWN, "remote region");

    multirail_transfer *transfer;
    multirail_agent_free(there);
    there = NULL;
    OK(multirail_peer_notify(peer, NOTHING, &transfer));
    FAILS(finish(transfer), PEER, "\"there\"");
}

static void wrong_arguments_are_named(void)
{
    static char name[MULTIRAIL_MAX_NAME_BYTES + 2], note[MULTIRAIL_MAX_NOTIFICATION_BYTES + 1];
    multirail_runtime *other_runtime = runtime;
    multirail_agent *agent = here;
    multirail_region *region = ours;
    multirail_remote_region *other_remote;
    multirail_peer *other_peer;
    multirail_bytes bytes;
    const char *text;
    size_t count, pages[] = {0, PAGES};

    setenv("OFI_NCCL_PROTOCOL", "neither", 1);
    FAILS(multirail_runtime_open(&other_runtime), SETUP, "OFI_NCCL_PROTOCOL");
    unsetenv("OFI_NCCL_PROTOCOL");
    OK(multirail_runtime_devices(runtime, &count));
    OK(multirail_runtime_device_gpu(runtime, count - 1, &text));
    TRUE(getenv("EFA_SIM_DIR") ? text && !strcmp(text, "0000:53:00.0") : !text);
    FAILS(multirail_runtime_device_gpu(runtime, count, &text), ARGUMENT, "no device");
    FAILS(multirail_agent_open(runtime, count, "name", &agent), ARGUMENT, "no device");
    FAILS(multirail_runtime_device_near_gpu(runtime, 1000, &count), ARGUMENT, "no GPU 1000");
    count = 1;
    OK(multirail_runtime_device_near_memory(runtime, our_words, &count));
    TRUE(count == 0);
    if (getenv("EFA_SIM_DIR"))
        OK(multirail_runtime_device_near_gpu(runtime, 0, &count));
    FAILS(multirail_agent_open(runtime, 0, "\xff", &agent), ARGUMENT, "UTF-8");
    memset(name, 'n', sizeof name - 1);
    FAILS(multirail_agent_open(runtime, 0, name, &agent), ARGUMENT, "not 120");

    void *read_only = mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    FAILS(multirail_region_register(here, read_only, PAGE, PAGE, &region), MEMORY, "writable");
    FAILS(multirail_region_register(here, our_words, 0, PAGE, &region), ARGUMENT, "a region has at least");
    FAILS(multirail_region_register(here, our_words, LEN, 0, &region), ARGUMENT, "a page has at least");
    FAILS(multirail_region_register(here, our_words, SIZE_MAX, PAGE, &region), MEMORY, "address space");
    TRUE(!other_runtime && !agent && !region);

    OK(multirail_region_descriptor(ours, &bytes));
    FAILS(multirail_peer_region(peer, bytes, &other_remote), ARGUMENT, "another peer's");
    FAILS(multirail_peer_add(here, bytes, &other_peer), ARGUMENT, "address");
    FAILS(multirail_peer_add(here, NOTHING, &other_peer), ARGUMENT, "cut short");
    FAILS(multirail_peer_add(here, (multirail_bytes){name, SIZE_MAX}, &other_peer), ARGUMENT, "an array");

    FAILS(multirail_batch_range(batch, ours, 1, remote, 0, LEN), ARGUMENT, "outside the local");
    FAILS(multirail_batch_range(batch, ours, 0, remote, SIZE_MAX, 2), ARGUMENT, "outside the remote");
    FAILS(multirail_batch_pages(batch, ours, pages, remote, pages, 2), ARGUMENT, "outside");
    FAILS(multirail_batch_pages(batch, ours, pages, remote, pages, SIZE_MAX / 4), ARGUMENT, "an array");
    FAILS(multirail_batch_notify(batch, (multirail_bytes){note, sizeof note}), ARGUMENT, "over the limit");
    FAILS(multirail_batch_signal(batch, remote, 4, 1), ARGUMENT, "multiple of 8");
    FAILS(multirail_counter_test(ours, 4, 1), ARGUMENT, "multiple of 8");
    FAILS(multirail_counter_wait(ours, LEN, 1, MULTIRAIL_NO_TIMEOUT), ARGUMENT, "outside");
    OK(multirail_batch_pages(batch, ours, NULL, remote, NULL, 0));
    OK(finish(start_write()));
    TRUE(their_words[0] == 0);

    OK(multirail_batch_range(batch, theirs, 0, remote, 8, 8));
    FAILS(finish(start_write()), ARGUMENT, "another");
}

static void every_null_is_named(void)
{
    const multirail_bytes missing = {NULL, 1};
    multirail_agent *agent;
    multirail_region *region;
    multirail_remote_region *other_remote;
    multirail_peer *other_peer;
    multirail_transfer *transfer;
    multirail_notification *notification, *other;
    multirail_bytes bytes;
    const char *text;
    uint64_t value;
    size_t count = 0;
    int fd;

    OK(multirail_peer_notify(peer, NOTHING, &transfer));
    OK(multirail_notification_wait(there, MULTIRAIL_NO_TIMEOUT, &notification));
    OK(finish(transfer));

    NULL_IS(runtime, multirail_runtime_open(NULL));
    NULL_IS(runtime, multirail_runtime_devices(NULL, &count));
    NULL_IS(count, multirail_runtime_devices(runtime, NULL));
    NULL_IS(runtime, multirail_runtime_device_gpu(NULL, 0, &text));
    NULL_IS(pci_address, multirail_runtime_device_gpu(runtime, 0, NULL));
    NULL_IS(runtime, multirail_runtime_device_near_gpu(NULL, 0, &count));
    NULL_IS(device, multirail_runtime_device_near_gpu(runtime, 0, NULL));
    NULL_IS(start, multirail_runtime_device_near_memory(runtime, NULL, &count));
    NULL_IS(runtime, multirail_agent_open(NULL, 0, "name", &agent));
    NULL_IS(name, multirail_agent_open(runtime, 0, NULL, &agent));
    NULL_IS(agent, multirail_agent_open(runtime, 0, "name", NULL));
    NULL_IS(agent, multirail_agent_address(NULL, &bytes));
    NULL_IS(address, multirail_agent_address(here, NULL));
    NULL_IS(agent, multirail_agent_fd(NULL, &fd));
    TRUE(fd == -1);
    NULL_IS(fd, multirail_agent_fd(here, NULL));
    NULL_IS(agent, multirail_agent_clear_fd(NULL));
    NULL_IS(agent, multirail_region_register(NULL, our_words, 1, PAGE, &region));
    NULL_IS(start, multirail_region_register(here, NULL, 1, PAGE, &region));
    NULL_IS(region, multirail_region_register(here, our_words, 1, PAGE, NULL));
    NULL_IS(region, multirail_region_descriptor(NULL, &bytes));
    NULL_IS(descriptor, multirail_region_descriptor(ours, NULL));
    NULL_IS(agent, multirail_peer_add(NULL, NOTHING, &other_peer));
    NULL_IS(address, multirail_peer_add(here, missing, &other_peer));
    NULL_IS(peer, multirail_peer_add(here, NOTHING, NULL));
    NULL_IS(agent, multirail_peer_remove(NULL, "there"));
    NULL_IS(name, multirail_peer_remove(here, NULL));
    NULL_IS(peer, multirail_peer_region(NULL, NOTHING, &other_remote));
    NULL_IS(descriptor, multirail_peer_region(peer, missing, &other_remote));
    NULL_IS(remote, multirail_peer_region(peer, NOTHING, NULL));
    NULL_IS(peer, multirail_peer_write(NULL, batch, &transfer));
    NULL_IS(batch, multirail_peer_write(peer, NULL, &transfer));
    NULL_IS(transfer, multirail_peer_write(peer, batch, NULL));
    NULL_IS(batch, multirail_peer_read(peer, NULL, &transfer));
    NULL_IS(bytes, multirail_peer_notify(peer, missing, &transfer));
    NULL_IS(peer, multirail_peer_timeout(NULL, 0));
    NULL_IS(peer, multirail_peer_cancel(NULL));
    NULL_IS(batch, multirail_batch_new(NULL));
    NULL_IS(batch, multirail_batch_range(NULL, ours, 0, remote, 0, 1));
    NULL_IS(local, multirail_batch_range(batch, NULL, 0, remote, 0, 1));
    NULL_IS(remote, multirail_batch_range(batch, ours, 0, NULL, 0, 1));
    NULL_IS(batch, multirail_batch_pages(NULL, ours, &count, remote, &count, 1));
    NULL_IS(local, multirail_batch_pages(batch, NULL, &count, remote, &count, 1));
    NULL_IS(local_pages, multirail_batch_pages(batch, ours, NULL, remote, &count, 1));
    NULL_IS(remote, multirail_batch_pages(batch, ours, &count, NULL, &count, 1));
    NULL_IS(remote_pages, multirail_batch_pages(batch, ours, &count, remote, NULL, 1));
    NULL_IS(batch, multirail_batch_notify(NULL, NOTHING));
    NULL_IS(bytes, multirail_batch_notify(batch, missing));
    NULL_IS(batch, multirail_batch_signal(NULL, remote, 0, 1));
    NULL_IS(remote, multirail_batch_signal(batch, NULL, 0, 1));
    NULL_IS(batch, multirail_batch_timeout(NULL, 0));
    NULL_IS(transfer, multirail_transfer_test(NULL));
    NULL_IS(transfer, multirail_transfer_wait(NULL, MULTIRAIL_NO_TIMEOUT));
    NULL_IS(transfer, multirail_transfer_cancel(NULL));
    NULL_IS(agent, multirail_notification_test(NULL, &other));
    NULL_IS(notification, multirail_notification_test(there, NULL));
    NULL_IS(agent, multirail_notification_wait(NULL, MULTIRAIL_NO_TIMEOUT, &other));
    NULL_IS(notification, multirail_notification_wait(there, MULTIRAIL_NO_TIMEOUT, NULL));
    NULL_IS(notification, multirail_notification_bytes(NULL, &bytes));
    NULL_IS(bytes, multirail_notification_bytes(notification, NULL));
    NULL_IS(notification, multirail_notification_sender(NULL, &text));
    NULL_IS(name, multirail_notification_sender(notification, NULL));
    NULL_IS(notification, multirail_notification_address(NULL, &bytes));
    NULL_IS(address, multirail_notification_address(notification, NULL));
    NULL_IS(region, multirail_counter_value(NULL, 0, &value));
    NULL_IS(value, multirail_counter_value(ours, 0, NULL));
    NULL_IS(region, multirail_counter_test(NULL, 0, 0));
    NULL_IS(region, multirail_counter_wait(NULL, 0, 0, MULTIRAIL_NO_TIMEOUT));

    multirail_notification_free(notification);
    multirail_notification_free(NULL);
    multirail_transfer_free(NULL);
    multirail_batch_free(NULL);
    multirail_remote_region_free(NULL);
    multirail_peer_free(NULL);
    multirail_runtime_free(NULL);
}

static int count_descriptors(void)
{
    DIR *folder = opendir("/proc/self/fd");
    int count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

int main(void)
{
    run(every_null_is_named);
    /* libfabric has by now opened what it keeps. */
    int descriptors = count_descriptors();
    run(wrong_arguments_are_named);
    run(the_descriptor_wakes_for_notifications_and_transfers);
    run(the_descriptor_wakes_for_counters);
    run(transfers_end_at_cancels_and_timeouts);
    run(a_freed_region_and_a_closed_peer_fail_transfers);
    TRUE(count_descriptors() == descriptors);
    return 0;
}
