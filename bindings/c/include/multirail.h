/* multirail: moves pages of host or GPU memory between named peers, over libfabric and EFA.
 *
 *     cc program.c $(pkg-config --cflags --libs multirail)
 *
 * An agent registers memory as regions, and adds each peer by its address. A batch lists pages of ours
 * and of a peer's, and one call writes or reads them all. A notification or a counter tells the peer
 * once they are in place. Addresses and descriptors are bytes, which travel by any means.
 *
 * Results. A function's result goes where its last argument points. After any status but MULTIRAIL_OK
 * it is NULL, zero, or -1 for a descriptor. A NULL argument is an error, but for an empty array and for a `_free`.
 *
 * Handles. Free each once, after all other calls on it have returned. They may be freed in any order.
 * Any thread may use one, and several may at once, except while one changes a batch. None works in a
 * forked child. Arguments are not kept beyond their call, but for the memory of a region.
 * A program that forks sets FI_EFA_FORK_SAFE=1 first, or on an old kernel or rdma-core EFA aborts it.
 */
#ifndef MULTIRAIL_H
#define MULTIRAIL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The longest name of an agent, without its NUL. */
#define MULTIRAIL_MAX_NAME_BYTES 119
/* The longest notification. */
#define MULTIRAIL_MAX_NOTIFICATION_BYTES 3840
/* A timeout or a limit that never passes. */
#define MULTIRAIL_NO_TIMEOUT UINT32_MAX

typedef struct multirail_runtime multirail_runtime;
typedef struct multirail_agent multirail_agent;
typedef struct multirail_region multirail_region;
typedef struct multirail_peer multirail_peer;
typedef struct multirail_remote_region multirail_remote_region;
typedef struct multirail_batch multirail_batch;
typedef struct multirail_transfer multirail_transfer;
typedef struct multirail_notification multirail_notification;

/* Those that the library gives last as long as the handle that they came from. */
typedef struct multirail_bytes {
    const void *data;
    size_t len;
} multirail_bytes;

/* ---- Errors ---- */

/* Errors are negative. Later versions may add more. */
typedef enum multirail_status {
    MULTIRAIL_OK = 0,
    /* Not yet. Only a `_test` gives it, and a `_wait` whose limit has passed. */
    MULTIRAIL_PENDING = 1,
    /* An argument is NULL, empty, out of bounds or garbled, or belongs to another agent or peer. */
    MULTIRAIL_ERROR_ARGUMENT = -1,
    /* A setting is wrong, or no device can be found or opened. */
    MULTIRAIL_ERROR_SETUP = -2,
    /* The memory cannot be registered. */
    MULTIRAIL_ERROR_MEMORY = -3,
    /* The transfer was cancelled, or its peer was replaced or removed. */
    MULTIRAIL_ERROR_CANCELLED = -4,
    /* The transfer was cancelled when its timeout had passed. */
    MULTIRAIL_ERROR_TIMED_OUT = -5,
    /* The transfer names a region that has been freed, here or at the peer. */
    MULTIRAIL_ERROR_WITHDRAWN = -6,
    /* The peer is lost, or was never reached. So are its later transfers, until it is added again. */
    MULTIRAIL_ERROR_PEER = -7,
    /* The agent can do no more. Free it, and open another. */
    MULTIRAIL_ERROR_CLOSED = -8,
    /* libfabric, CUDA or the system failed. */
    MULTIRAIL_ERROR_SYSTEM = -9,
    /* multirail has a bug. */
    MULTIRAIL_ERROR_INTERNAL = -10
} multirail_status;

/* The message of this thread's last error, which names its cause. It lasts until the thread's next
 * error, and is never NULL. */
const char *multirail_last_error(void);

/* ---- The runtime ---- */

/* Finds this host's devices, with the settings in the environment. A process needs only one runtime.
 * Warnings, such as that of a dead rail, go to standard error. */
multirail_status multirail_runtime_open(multirail_runtime **runtime);

/* How many devices there are. A device is the NICs beside one GPU. They are numbered from 0. */
multirail_status multirail_runtime_devices(const multirail_runtime *runtime, size_t *count);

/* The PCI address of the GPU beside a device, such as "0000:53:00.0", or NULL if it has none. The text
 * lasts as long as the runtime. */
multirail_status multirail_runtime_device_gpu(const multirail_runtime *runtime, size_t device,
                                              const char **pci_address);

/* The device that is nearest to the GPU with this CUDA ordinal. */
multirail_status multirail_runtime_device_near_gpu(const multirail_runtime *runtime, uint32_t ordinal,
                                                   size_t *device);

/* The same for the GPU whose memory is at `start`. For host memory it is device 0. */
multirail_status multirail_runtime_device_near_memory(const multirail_runtime *runtime, const void *start,
                                                      size_t *device);

void multirail_runtime_free(multirail_runtime *runtime);

/* ---- Agents ---- */

/* Opens an agent on every rail of a device. Its peers know it by `name`, which is UTF-8. It serves their
 * transfers with no further call. */
multirail_status multirail_agent_open(const multirail_runtime *runtime, size_t device, const char *name,
                                      multirail_agent **agent);

/* What another agent passes to multirail_peer_add, up to 256 bytes. Keep it from strangers. */
multirail_status multirail_agent_address(const multirail_agent *agent, multirail_bytes *address);

/* A descriptor for poll, select or epoll. Do not read or close it. It lasts as long as the agent.
 *
 * Once a `_test` of the agent's notifications, transfers or counters has given MULTIRAIL_PENDING, the
 * descriptor becomes readable when that test should be made again, which may be before it would succeed.
 * So call multirail_agent_clear_fd, test all that you await until each is pending, and then poll. */
multirail_status multirail_agent_fd(const multirail_agent *agent, int *fd);

/* Makes that descriptor unreadable again. */
multirail_status multirail_agent_clear_fd(const multirail_agent *agent);

/* The agent closes once its regions, peers and transfers have been freed too. */
void multirail_agent_free(multirail_agent *agent);

/* ---- Regions ---- */

/* Registers the `len` bytes at `start`, in host memory or a GPU's, for the agent's own transfers and for
 * any number of peers'. The memory must stay allocated until the region has been freed. The thread needs
 * no CUDA context. multirail_batch_pages counts in pages of `page_bytes`, which ranges and counters ignore.
 *
 * A NIC waits for no CUDA stream, so the work that fills a page must have ended before its transfer starts. */
multirail_status multirail_region_register(const multirail_agent *agent, void *start, size_t len,
                                           size_t page_bytes, multirail_region **region);

/* What any peer passes to multirail_peer_region. */
multirail_status multirail_region_descriptor(const multirail_region *region, multirail_bytes *descriptor);

/* Withdraws the region. Only the transfers that name it fail, and once this returns nothing touches the
 * memory. It blocks for a round trip to each peer that has connected, or for 250 ms if one hangs.
 *
 * On rails that cannot fence, only closing the agent can stop such a peer. There this does that after 2
 * seconds, or at once if a peer has ever been lost or has left with writes in flight. */
void multirail_region_free(multirail_region *region);

/* ---- Peers ---- */

/* Adds the peer with `address`, which is connected at its first transfer.
 *
 * Adding one again gives another handle to the same peer, or a new connection if that has failed. Another
 * agent of the same name, such as a restarted one, replaces it, and the old one's transfers are cancelled,
 * later ones too. The old one's address is then refused. */
multirail_status multirail_peer_add(const multirail_agent *agent, multirail_bytes address,
                                    multirail_peer **peer);

/* Has the agent forget the peer called `name`, and cancels its transfers. Its handles are still to free. */
multirail_status multirail_peer_remove(const multirail_agent *agent, const char *name);

/* The region of this peer's that has `descriptor`. */
multirail_status multirail_peer_region(const multirail_peer *peer, multirail_bytes descriptor,
                                       multirail_remote_region **remote);

void multirail_remote_region_free(multirail_remote_region *remote);

/* Starts to copy the ranges of `batch` to the peer. Leave their bytes alone until the transfer has ended.
 * If it fails, even at once, it is the transfer that says so.
 *
 * A notification or a signal comes once, after its own ranges are in place, and those of all earlier
 * transfers with this peer that have not failed. Nothing else is in order. */
multirail_status multirail_peer_write(const multirail_peer *peer, const multirail_batch *batch,
                                      multirail_transfer **transfer);

/* Starts to copy them from the peer. Otherwise as multirail_peer_write. */
multirail_status multirail_peer_read(const multirail_peer *peer, const multirail_batch *batch,
                                     multirail_transfer **transfer);

/* Sends a notification alone. */
multirail_status multirail_peer_notify(const multirail_peer *peer, multirail_bytes bytes,
                                       multirail_transfer **transfer);

/* Sets the timeout of later transfers whose batches have none. At first it is MULTIRAIL_NO_TIMEOUT, so a
 * peer that is paused is waited for. */
multirail_status multirail_peer_timeout(const multirail_peer *peer, uint32_t timeout_ms);

/* Cancels all of the peer's transfers that are under way. */
multirail_status multirail_peer_cancel(const multirail_peer *peer);

/* Frees only the handle. The agent keeps the peer until it is removed or replaced. */
void multirail_peer_free(multirail_peer *peer);

/* ---- Batches ---- */

/* Makes an empty list of ranges, which may lie in any number of regions. They move in no order, so their
 * destinations should not overlap. A call that fails leaves the batch as it was. Once a transfer has
 * started, its batch may be changed, used again or freed. */
multirail_status multirail_batch_new(multirail_batch **batch);

/* Adds the `len` bytes at `local_offset` in `local`, and at `remote_offset` in `remote`. */
multirail_status multirail_batch_range(multirail_batch *batch, const multirail_region *local,
                                       size_t local_offset, const multirail_remote_region *remote,
                                       size_t remote_offset, size_t len);

/* Adds `count` pages by their indices in `local` and in `remote`, whose pages must have the same size. */
multirail_status multirail_batch_pages(multirail_batch *batch, const multirail_region *local,
                                       const size_t *local_pages, const multirail_remote_region *remote,
                                       const size_t *remote_pages, size_t count);

/* Has the peer get a notification of `bytes` once all is in place. A batch has at most one. */
multirail_status multirail_batch_notify(multirail_batch *batch, multirail_bytes bytes);

/* Has `add` added to the peer's counter at `offset` in `remote` once all is in place. A counter is a
 * uint64_t in host memory, at an address that is a multiple of 8. A batch has at most one signal. */
multirail_status multirail_batch_signal(multirail_batch *batch, const multirail_remote_region *remote,
                                        size_t offset, uint64_t add);

/* Has a transfer cancelled if it has not ended this long after its start. */
multirail_status multirail_batch_timeout(multirail_batch *batch, uint32_t timeout_ms);

void multirail_batch_free(multirail_batch *batch);

/* ---- Transfers ---- */

/* Makes progress, and gives MULTIRAIL_PENDING or how the transfer has ended, as often as it is asked.
 *
 * After MULTIRAIL_OK its ranges are in place, where a GPU sees them. However it has ended, our pages are
 * ours again. One that fails may have been done in part or in whole, but never notifies without its data. */
multirail_status multirail_transfer_test(const multirail_transfer *transfer);

/* The same, but it blocks for up to `limit_ms`. The transfer goes on after that. */
multirail_status multirail_transfer_wait(const multirail_transfer *transfer, uint32_t limit_ms);

/* Has the transfer end with MULTIRAIL_ERROR_CANCELLED, unless it has ended. Its pages are in use until
 * then, which is within half a second even if the peer hangs.
 *
 * With a peer that answers, no more of its data lands afterwards. At one that hangs, what had left may. A
 * notification or a signal that has left may still come, but only with all its data. Other transfers carry
 * on, except on rails that cannot fence: there a peer that hangs for 2 seconds closes the agent. */
multirail_status multirail_transfer_cancel(const multirail_transfer *transfer);

/* A transfer that has not ended goes on, for as long as its agent is open. */
void multirail_transfer_free(multirail_transfer *transfer);

/* ---- Notifications ---- */

/* Takes the next notification from any peer, or gives MULTIRAIL_PENDING. Those of one peer come in the
 * order in which they were sent. Once 1 MiB of them are unread, their senders' transfers wait. */
multirail_status multirail_notification_test(const multirail_agent *agent,
                                             multirail_notification **notification);

/* The same, but it blocks for up to `limit_ms`. */
multirail_status multirail_notification_wait(const multirail_agent *agent, uint32_t limit_ms,
                                             multirail_notification **notification);

/* What it says. */
multirail_status multirail_notification_bytes(const multirail_notification *notification,
                                              multirail_bytes *bytes);

/* The name of the agent that sent it. The text lasts as long as the notification. */
multirail_status multirail_notification_sender(const multirail_notification *notification,
                                               const char **name);

/* That agent's address. To answer, pass it to multirail_peer_add. */
multirail_status multirail_notification_address(const multirail_notification *notification,
                                                multirail_bytes *address);

void multirail_notification_free(multirail_notification *notification);

/* ---- Counters ---- */

/* The value of the counter at `offset`. What the signals that it counts followed is in place. */
multirail_status multirail_counter_value(const multirail_region *region, size_t offset, uint64_t *value);

/* Makes progress, and gives MULTIRAIL_PENDING while that value is less than `at_least`. */
multirail_status multirail_counter_test(const multirail_region *region, size_t offset, uint64_t at_least);

/* The same, but it blocks for up to `limit_ms`. */
multirail_status multirail_counter_wait(const multirail_region *region, size_t offset, uint64_t at_least,
                                        uint32_t limit_ms);

#ifdef __cplusplus
}
#endif

#endif
