// One rank of a job that puts with signals: one_sided puts|gin RANK RANK_COUNT SCRATCH_DIRECTORY.
//
// In each round every rank puts to every other. A kernel checks each word as soon as its signal shows.
#include <nccl.h>
#include <nccl_device.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>

#define MUST(call) must(int(call), #call)

void must(int status, const char* call) {
  if (status == 0) return;
  fprintf(stderr, "%s gave %d\n", call, status);
  _exit(1);
}

// From an inline write to many stripes, with lengths that no stripe size divides.
constexpr size_t WORD_COUNTS[] = {1, 257, 40001, 300007};
constexpr size_t SLOT_WORDS = 1 << 19, SLOT_BYTES = SLOT_WORDS * sizeof(unsigned);
constexpr int ROUNDS = 16, THREADS = 512;

// A window has one slot for each rank.
struct Window {
  unsigned* words;
  ncclWindow_t nccl = nullptr;

  Window(ncclComm_t comm, int ranks) {
    MUST(ncclMemAlloc((void**)&words, ranks * SLOT_BYTES));
    MUST(ncclCommWindowRegister(comm, words, ranks * SLOT_BYTES, &nccl, NCCL_WIN_COLL_SYMMETRIC));
    MUST(nccl == nullptr);
  }

  void close(ncclComm_t comm) {
    MUST(ncclCommWindowDeregister(comm, nccl));
    MUST(ncclMemFree(words));
  }
};

struct Round {
  int number, rank, ranks;
  size_t count;
  Window source, target;
  unsigned* wrong;

  __device__ unsigned word(int from, int to, size_t index) const {
    return 2654435761u * unsigned(index + 1) + (number * ranks + from) * ranks + to;
  }

  __device__ void check(int from) const {
    const volatile unsigned* slot = target.words + from * SLOT_WORDS;
    for (size_t index = threadIdx.x; index < count; index += blockDim.x)
      if (slot[index] != word(from, rank, index)) atomicAdd(wrong, 1);
  }
};

__global__ void fill(Round round) {
  for (int to = 0; to < round.ranks; to++)
    for (size_t index = threadIdx.x; index < round.count; index += blockDim.x)
      round.source.words[to * SLOT_WORDS + index] = round.word(round.rank, to, index);
}

__global__ void check(Round round, int from) { round.check(from); }

void put_from_the_host(const Round& round, ncclComm_t comm, cudaStream_t stream) {
  MUST(ncclGroupStart());
  for (int peer = 0; peer < round.ranks; peer++)
    if (peer != round.rank)
      MUST(ncclPutSignal(round.source.words + peer * SLOT_WORDS, round.count, ncclUint32, peer,
                         round.target.nccl, round.rank * SLOT_BYTES, 0, 0, 0, comm, stream));
  MUST(ncclGroupEnd());
  for (int peer = 0; peer < round.ranks; peer++) {
    if (peer == round.rank) continue;
    ncclWaitSignalDesc_t one{1, peer, 0, 0};
    MUST(ncclWaitSignal(1, &one, comm, stream));
    check<<<1, THREADS, 0, stream>>>(round, peer);
  }
}

// Each rank has a signal of its own at each peer.
__global__ void put_from_a_kernel(Round round, ncclDevComm comm) {
  ncclGin gin{comm, 0};
  int own = threadIdx.x;
  if (own < round.ranks && own != round.rank)
    gin.put(ncclTeamWorld(comm), own, round.target.nccl, round.rank * SLOT_BYTES, round.source.nccl,
            own * SLOT_BYTES, round.count * sizeof(unsigned), ncclGin_SignalInc{unsigned(round.rank)});
  for (int peer = 0; peer < round.ranks; peer++) {
    if (peer == round.rank) continue;
    gin.waitSignal(ncclCoopCta(), peer, round.number + 1);
    round.check(peer);
    // The wait is for "at least", so it would not show a signal that was applied twice.
    if (gin.readSignal(peer) != round.number + 1) atomicAdd(round.wrong, 1);
  }
  gin.flush(ncclCoopCta());
}

ncclUniqueId agree_on_id(int rank, const std::string& scratch) {
  ncclUniqueId id;
  std::string path = scratch + "/id", draft = path + "-draft";
  if (rank == 0) {
    MUST(ncclGetUniqueId(&id));
    std::ofstream(draft).write(id.internal, sizeof id);
    MUST(rename(draft.c_str(), path.c_str()));
  }
  while (!std::ifstream(path).read(id.internal, sizeof id)) usleep(10000);
  return id;
}

int main(int, char** arguments) {
  bool is_gin = arguments[1] == std::string("gin");
  int rank = atoi(arguments[2]), ranks = atoi(arguments[3]);
  ncclComm_t comm;
  ncclDevComm device_comm;
  cudaStream_t stream;
  unsigned *wrong, wrong_everywhere;
  MUST(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  MUST(cudaMalloc(&wrong, sizeof *wrong));
  MUST(cudaMemsetAsync(wrong, 0, sizeof *wrong, stream));
  MUST(ncclCommInitRank(&comm, ranks, agree_on_id(rank, arguments[4]), rank));
  Window source(comm, ranks), target(comm, ranks);
  if (is_gin) {
    ncclDevCommRequirements needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    needs.ginSignalCount = ranks;
    needs.ginConnectionType = NCCL_GIN_CONNECTION_FULL;
    MUST(ncclDevCommCreate(comm, &needs, &device_comm));
  }

  for (int number = 0; number <= ROUNDS; number++) {
    // This is also the barrier after which slots may be written again.
    MUST(ncclAllReduce(wrong, wrong, 1, ncclUint32, ncclSum, comm, stream));
    MUST(cudaStreamSynchronize(stream));
    MUST(cudaMemcpy(&wrong_everywhere, wrong, sizeof *wrong, cudaMemcpyDeviceToHost));
    MUST(wrong_everywhere);
    if (number == ROUNDS) break;
    Round round{number, rank, ranks, WORD_COUNTS[number % std::size(WORD_COUNTS)], source, target, wrong};
    fill<<<1, THREADS, 0, stream>>>(round);
    if (is_gin)
      put_from_a_kernel<<<1, THREADS, 0, stream>>>(round, device_comm);
    else
      put_from_the_host(round, comm, stream);
    MUST(cudaGetLastError());
  }

  if (is_gin) MUST(ncclDevCommDestroy(comm, &device_comm));
  source.close(comm);
  target.close(comm);
  MUST(ncclCommDestroy(comm));
}
