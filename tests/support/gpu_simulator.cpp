// A simulator of the CUDA driver, NCCL and NVRTC, for tests on a machine with no GPU.
//
// Each stream is a thread that runs its work late, and memory comes and goes in a stream's order. A
// kernel is its own source, built for the host. Whatever the real libraries forbid or leave undefined
// aborts the process with "simulator:". Nothing here can wait for a whole device, so code that tries
// does not load. The functions are declared by NVIDIA's own headers.

#include <cuda.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <random>
#include <sstream>
#include <string>
#include <thread>
#include <utility>
#include <vector>

// nccl.h needs only two types from the runtime's headers, which gpu_simulator.sh leaves empty.
typedef CUstream cudaStream_t;
typedef CUevent cudaEvent_t;
#include <nccl.h>

namespace kernels {
struct Index {
  unsigned x, y;
};
thread_local Index blockIdx, blockDim, gridDim, threadIdx;
float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
#define __device__
#define __global__
#include "../../examples/multi_gpu/model.cu"
#include "../../kernels/src/cuda/kernels.cu"
}  // namespace kernels

using Work = std::function<void()>;
using Lock = std::unique_lock<std::mutex>;

static void require(bool holds, const char* rule) {
  if (holds) return;
  fprintf(stderr, "simulator: %s\n", rule);
  abort();
}

static void sleep_us(int microseconds) { std::this_thread::sleep_for(std::chrono::microseconds(microseconds)); }

static int setting(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

// With this, the host plays the default stream and its memory the GPU's, as torch's CPU tensors need.
static const bool host_is_gpu = setting("SIMULATOR_HOST_IS_GPU", 0);

// What tests set and read.
static std::atomic<bool> is_stalled, is_network_broken, are_calls_stuck;
static std::atomic<long> uploaded_bytes, downloaded_bytes, nccl_operations, aborts;
static std::atomic<long> uploads, downloads, launches, waits, event_queries;

// ---- Devices and streams

struct CUctx_st {
  int gpu;
  CUstream default_stream;
};

struct CUstream_st {
  int gpu;
  bool is_default;
  std::atomic<bool> is_capturing{false};
  std::mutex mutex;
  std::condition_variable has_work;
  std::deque<Work> queue;

  CUstream_st(int gpu, bool is_default) : gpu(gpu), is_default(is_default) {
    std::thread([this] { run(); }).detach();
  }

  void run() {
    std::minstd_rand random(getpid() + is_default);
    for (;;) {
      Lock lock(mutex);
      has_work.wait(lock, [&] { return !queue.empty(); });
      Work work = std::move(queue.front());
      queue.pop_front();
      lock.unlock();
      if (random() % 8 == 0) sleep_us(300);
      while (is_default && is_stalled) sleep_us(100);
      work();
    }
  }

  void add(Work work) {
    require(!is_capturing, "the work would go into a graph, whose replay leaves out the host's part");
    if (is_default && host_is_gpu) return work();
    Lock lock(mutex);
    queue.push_back(std::move(work));
    has_work.notify_one();
  }
};

// A stream that waits for an event waits for the record that was the last at the time.
struct CUevent_st {
  int gpu;
  std::shared_ptr<std::atomic<bool>> has_happened;
  // The host cannot go on without what a download brings, so each such event that it asks for is a wait.
  bool follows_download = false;
};

static thread_local bool has_just_downloaded;

// In the global mode, which torch uses, a call that is unsafe on any thread invalidates a capture.
static thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
static std::atomic<int> captures;

static void unsafe_during_capture() {
  require(!captures || capture_mode != CU_STREAM_CAPTURE_MODE_GLOBAL, "this call has invalidated a graph capture");
}

struct CUmemPoolHandle_st {
  int gpu;
  bool is_default;
};

static thread_local std::vector<CUcontext> contexts;

static std::vector<int> visible_gpus() {
  std::vector<int> gpus;
  int count = setting("SIMULATOR_GPUS", 8);
  std::stringstream list(getenv("CUDA_VISIBLE_DEVICES") ? getenv("CUDA_VISIBLE_DEVICES") : "0,1,2,3,4,5,6,7");
  for (std::string gpu; getline(list, gpu, ',') && atoi(gpu.c_str()) < count;) gpus.push_back(atoi(gpu.c_str()));
  return gpus;
}

static CUcontext current() {
  require(!contexts.empty(), "no context is current");
  return contexts.back();
}

static CUstream checked(CUstream stream) {
  require(!stream || stream->gpu == current()->gpu, "the stream is of another GPU");
  return stream ? stream : current()->default_stream;
}

// ---- Memory

constexpr int PINNED = -1;

struct Block {
  size_t bytes;
  int gpu;
  bool is_live;
};
static std::mutex& memory_mutex = *new std::mutex;
static std::map<CUdeviceptr, Block>& blocks = *new std::map<CUdeviceptr, Block>;

// Called when the work runs, not when it is queued.
static char* at(CUdeviceptr address, size_t bytes, int gpu) {
  Lock lock(memory_mutex);
  auto block = blocks.upper_bound(address);
  bool is_known = block != blocks.begin() && address < (--block)->first + block->second.bytes;
  if (!is_known && host_is_gpu && gpu != PINNED) return (char*)address;
  require(is_known && address + bytes <= block->first + block->second.bytes, "the memory is out of bounds or not pinned");
  require(block->second.gpu == gpu, "the memory is in another place");
  require(block->second.is_live, "the memory is not yet allocated, or freed already");
  return (char*)address;
}

// Addresses are never used twice, and a kernel that touches dead memory faults.
static CUdeviceptr reserve(size_t bytes, int gpu) {
  require(bytes > 0, "nothing cannot be allocated");
  auto address = (CUdeviceptr)mmap(nullptr, bytes + 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  Lock lock(memory_mutex);
  blocks[address] = {bytes, gpu, false};
  return address;
}

static void set_live(CUdeviceptr address, bool is_live) {
  Lock lock(memory_mutex);
  require(blocks.count(address) && blocks[address].is_live != is_live, "the memory is freed twice, or is no allocation");
  Block& block = blocks[address];
  block.is_live = is_live;
  mmap((void*)address, block.bytes, is_live ? PROT_READ | PROT_WRITE : PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  if (!is_live) return;
  madvise((void*)address, block.bytes, MADV_HUGEPAGE);
  memset((void*)address, 0xff, block.bytes);
}

static CUresult copy(CUdeviceptr to, int to_gpu, CUdeviceptr from, int from_gpu, size_t bytes, CUstream stream) {
  checked(stream)->add([=] { memcpy(at(to, bytes, to_gpu), at(from, bytes, from_gpu), bytes); });
  return CUDA_SUCCESS;
}

// ---- Kernels

// Takes a launch's arguments, and returns the work of one thread.
struct CUfunc_st {
  std::function<Work(void**)> bind;
};

template <class... Parameters>
static CUfunction function_of(void (*kernel)(Parameters...)) {
  return new CUfunc_st{[kernel](void** arguments) -> Work {
    std::tuple<Parameters...> values{*(Parameters*)*arguments++...};
    return [=] { std::apply(kernel, values); };
  }};
}

// ---- NCCL. Rank 0 passes every rank's message on to all, over sockets with no name on disk.

struct ncclComm {
  int rank, size, gpu;
  std::vector<int> sockets;
  std::atomic<ncclResult_t> state{ncclSuccess};
  std::atomic<bool> is_aborted{false};
  std::atomic<int> calls_inside{0};

  // As on a real network, a lost peer is an error to poll for, and the work hangs until an abort.
  bool move(int socket, char* bytes, size_t count, bool sends) {
    while (count > 0 && !is_aborted) {
      pollfd ready{socket, (short)(sends ? POLLOUT : POLLIN), 0};
      if (poll(&ready, 1, 5) <= 0) continue;
      ssize_t moved = is_network_broken ? 0 : sends ? send(socket, bytes, count, MSG_NOSIGNAL | MSG_DONTWAIT) : recv(socket, bytes, count, 0);
      if (moved <= 0) {
        state = ncclRemoteError;
        sleep_us(1000);
      } else {
        bytes += moved, count -= moved;
      }
    }
    return !is_aborted;
  }

  bool move(int socket, std::string& message, bool sends) {
    size_t length = message.size();
    if (!move(socket, (char*)&length, sizeof length, sends)) return false;
    message.resize(length);
    return move(socket, message.data(), length, sends);
  }

  // Every rank's message, or none after an abort.
  std::vector<std::string> exchange(std::string own) {
    std::vector<std::string> all(size);
    all[rank] = std::move(own);
    bool is_fine = !is_aborted && (rank == 0 || move(sockets[0], all[rank], true));
    for (int peer = 1; rank == 0 && peer < size; peer++) is_fine = is_fine && move(sockets[peer], all[peer], false);
    for (int peer = rank == 0; peer < (rank == 0 ? size : 1); peer++) {
      for (std::string& message : all) is_fine = is_fine && move(sockets[peer], message, rank == 0);
    }
    if (!is_fine) all.clear();
    return all;
  }

  std::vector<std::string> exchange(const std::string& call, const void* data, size_t bytes) {
    for (const std::string& other : exchange(call)) require(other == call, "the ranks made different NCCL calls");
    nccl_operations++;
    return exchange(bytes ? std::string(at((CUdeviceptr)data, bytes, gpu), bytes) : "");
  }

  void deliver(const std::string& message, void* data) {
    memcpy(at((CUdeviceptr)data, message.size(), gpu), message.data(), message.size());
  }

  void connect_all(ncclUniqueId id);
};

// Counts a call that is inside a communicator.
struct Inside {
  ncclComm_t comm;
  explicit Inside(ncclComm_t comm) : comm(comm) {
    comm->calls_inside++;
    require(!comm->is_aborted, "the communicator was aborted");
  }
  ~Inside() { comm->calls_inside--; }
};

static int listener = -1;

static sockaddr_un address_of(const ncclUniqueId& id) {
  sockaddr_un address{AF_UNIX, {}};
  memcpy(address.sun_path + 1, id.internal, 64);
  return address;
}

void ncclComm::connect_all(ncclUniqueId id) {
  sockaddr_un address = address_of(id);
  sockets.resize(size);
  if (rank > 0) {
    sockets[0] = socket(AF_UNIX, SOCK_STREAM, 0);
    require(connect(sockets[0], (sockaddr*)&address, sizeof address) == 0, "the unique id is not rank 0's");
    move(sockets[0], (char*)&rank, sizeof rank, true);
  }
  for (int joined = 1, peer = 0; rank == 0 && joined < size; joined++) {
    int accepted = accept(listener, nullptr, nullptr);
    move(accepted, (char*)&peer, sizeof peer, false);
    sockets[peer] = accepted;
  }
  std::string own = std::to_string(gpu) + " on " + (getenv("NCCL_HOSTID") ? getenv("NCCL_HOSTID") : "");
  std::vector<std::string> gpus = exchange(own);
  bool is_shared = std::count(gpus.begin(), gpus.end(), own) > 1;
  state = is_shared && !setting("NCCL_MULTI_RANK_GPU_ENABLE", 0) ? ncclInvalidUsage : ncclSuccess;
}

struct Swap {
  void* data;
  size_t bytes;
  int peer;
};

static thread_local struct {
  bool is_open;
  ncclComm_t comm;
  CUstream stream;
  std::vector<Work> collectives;
  std::vector<Swap> sends, receives;
} group;

static ncclResult_t join_group(ncclComm_t comm, CUstream stream, Work work) {
  require(group.is_open, "this simulator takes NCCL calls only in a group");
  Inside inside(comm);
  require(comm->state != ncclInProgress, "the communicator's last call is not complete");
  require(checked(stream)->gpu == comm->gpu, "the stream is not of the communicator's GPU");
  group.comm = comm, group.stream = checked(stream);
  if (work) group.collectives.push_back(work);
  return ncclSuccess;
}

// In reverse, so that nothing can rely on the order of the ranks.
template <class T>
static void reduce(std::vector<std::string>& all, ncclRedOp_t op) {
  T* result = (T*)all.back().data();
  for (int rank = all.size() - 2; rank >= 0; rank--) {
    for (size_t at = 0; at < all[rank].size() / sizeof(T); at++) {
      T value = ((T*)all[rank].data())[at];
      result[at] = op == ncclSum ? result[at] + value : op == ncclMin ? std::min(result[at], value) : std::max(result[at], value);
    }
  }
}

extern "C" {

// NVRTC asks a loaded driver for its private tables.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_FOUND; }

void simulator_stall(int stalls) { is_stalled = stalls; }
void simulator_break_network() { is_network_broken = true; }
void simulator_block_calls() { are_calls_stuck = true; }
long simulator_uploaded_bytes() { return uploaded_bytes; }
long simulator_downloaded_bytes() { return downloaded_bytes; }
long simulator_nccl_operations() { return nccl_operations; }
long simulator_aborts() { return aborts; }
long simulator_uploads() { return uploads; }
long simulator_downloads() { return downloads; }
long simulator_launches() { return launches; }
long simulator_waits() { return waits; }
long simulator_event_queries() { return event_queries; }

// A stream like those that torch makes for a program.
CUstream simulator_new_stream(int gpu) { return new CUstream_st(gpu, false); }
void simulator_capture(CUstream stream, int captures_now) { stream->is_capturing = captures_now, captures += captures_now ? 1 : -1; }

// Queues a copy within the host's memory that takes a while, as a kernel of torch's would.
void simulator_copy_late(CUstream stream, void* to, const void* from, size_t bytes) {
  stream->add([=] { sleep_us(200000), memcpy(to, from, bytes); });
}

long simulator_live_allocations() {
  Lock lock(memory_mutex);
  return std::count_if(blocks.begin(), blocks.end(), [](auto& block) { return block.second.is_live && block.second.gpu != PINNED; });
}

#define OK(...) { __VA_ARGS__; return CUDA_SUCCESS; }

CUresult cuInit(unsigned) { return visible_gpus().empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, const char** text) OK(*text = error == CUDA_ERROR_NO_DEVICE ? "no CUDA-capable device is detected" : "simulated error")
CUresult cuDriverGetVersion(int* version) OK(*version = 13000)
CUresult cuDeviceGetCount(int* count) OK(*count = visible_gpus().size())
CUresult cuDeviceGetName(char* name, int room, CUdevice gpu) OK(snprintf(name, room, "Simulated GPU %d", gpu))
CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice gpu) OK(memset(uuid, gpu + 1, sizeof *uuid))
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) OK(*value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 0)
CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool, CUdevice gpu) OK(*pool = new CUmemPoolHandle_st{gpu, true})
CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute, void*) OK(require(!pool->is_default, "the default pool is torch's too"))
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) OK(std::swap(*mode, capture_mode))
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) OK(*status = (CUstreamCaptureStatus)(bool)checked(stream)->is_capturing)
CUresult cuCtxPushCurrent(CUcontext context) OK(contexts.push_back(context))
CUresult cuCtxSetCurrent(CUcontext context) OK(contexts = {context})
CUresult cuCtxPopCurrent(CUcontext* context) OK(*context = current(), contexts.pop_back())
CUresult cuEventCreate(CUevent* event, unsigned) OK(*event = new CUevent_st{current()->gpu, nullptr})
CUresult cuEventDestroy(CUevent event) OK(delete event)

CUresult cuEventQuery(CUevent event) {
  unsafe_during_capture();
  event_queries++, waits += std::exchange(event->follows_download, false);
  return *event->has_happened ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  require(properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED && properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE, "the pool is not of a GPU's memory");
  OK(*pool = new CUmemPoolHandle_st{visible_gpus().at(properties->location.id), false})
}

CUresult cuDeviceGet(CUdevice* gpu, int ordinal) {
  if (ordinal >= (int)visible_gpus().size()) return CUDA_ERROR_INVALID_DEVICE;
  OK(*gpu = visible_gpus()[ordinal])
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice gpu) {
  static std::map<int, CUcontext> primary;
  Lock lock(memory_mutex);
  if (!primary[gpu]) primary[gpu] = new CUctx_st{gpu, new CUstream_st(gpu, true)};
  OK(*context = primary[gpu])
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  require(flags == CU_STREAM_NON_BLOCKING, "such a stream would wait for the default one");
  OK(*stream = new CUstream_st(current()->gpu, false))
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  require(event->gpu == checked(stream)->gpu, "the event is of another GPU");
  event->follows_download = std::exchange(has_just_downloaded, false);
  auto has_happened = event->has_happened = std::make_shared<std::atomic<bool>>(false);
  OK(checked(stream)->add([=] { *has_happened = true; }))
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  OK(checked(stream)->add([has_happened = event->has_happened] {
    for (int pause = 20; !*has_happened; pause = std::min(2 * pause, 1000)) sleep_us(pause);
  }))
}

CUresult cuMemAllocAsync(CUdeviceptr* out, size_t bytes, CUstream stream) {
  if (bytes >> 36) return CUDA_ERROR_OUT_OF_MEMORY;
  CUdeviceptr address = *out = reserve(bytes, current()->gpu);
  OK(checked(stream)->add([=] { set_live(address, true); }))
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* out, size_t bytes, CUmemoryPool pool, CUstream stream) {
  require(pool->gpu == current()->gpu, "the pool is of another GPU");
  return cuMemAllocAsync(out, bytes, stream);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) OK(checked(stream)->add([=] { set_live(address, false); }))

CUresult cuMemHostAlloc(void** out, size_t bytes, unsigned flags) {
  unsafe_during_capture();
  require(current() && flags == CU_MEMHOSTALLOC_PORTABLE, "the memory would be pinned for one GPU only");
  OK(*out = (void*)reserve(bytes, PINNED), set_live((CUdeviceptr)*out, true))
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
  OK(checked(stream)->add([=, gpu = current()->gpu] { memset(at(to, bytes, gpu), value, bytes); }))
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  uploads++, uploaded_bytes += bytes;
  return copy(to, current()->gpu, (CUdeviceptr)from, PINNED, bytes, stream);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  downloads++, downloaded_bytes += bytes, has_just_downloaded = true;
  return copy((CUdeviceptr)to, PINNED, from, current()->gpu, bytes, stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return copy(to, current()->gpu, from, current()->gpu, bytes, stream);
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  require(!memcmp(image, "\177ELF", 4) || strstr((const char*)image, ".entry"), "the image is neither a cubin nor PTX");
  OK(*module = (CUmodule)current())
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  require(module == (CUmodule)current(), "the module is of another GPU");
#define KERNEL(known) if (!strcmp(name, #known)) OK(*function = function_of(kernels::known))
  KERNEL(pack) KERNEL(unpack) KERNEL(fold) KERNEL(sum_rows) KERNEL(backward) KERNEL(descend)
  return CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                        unsigned, unsigned, unsigned, CUstream stream, void** arguments, void**) {
  require(blocks_x && blocks_y && blocks_y < 65536 && blocks_z == 1 && threads && threads <= 1024, "the launch's size is invalid");
  launches++;
  OK(checked(stream)->add([=, thread = function->bind(arguments)] {
    using namespace kernels;
    // Fewer blocks than were asked for make the threads loop, as they do over a big input.
    gridDim = {std::min(blocks_x, blocks_x / 16 | 3), blocks_y}, blockDim = {threads, 1};
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) thread();
  }))
}

// No cubin ever runs here, so a test need not wait seconds for the real NVRTC in each process.
static const char CUBIN[] = "\177ELF";
int nvrtcVersion(int* major, int* minor) OK(*major = 13, *minor = 0)
int nvrtcCreateProgram(void**, const char*, const char*, int, const char**, const char**) OK()
int nvrtcCompileProgram(void*, int, const char**) OK()
int nvrtcGetProgramLogSize(void*, size_t* size) OK(*size = 1)
int nvrtcGetProgramLog(void*, char* log) OK(*log = 0)
int nvrtcGetCUBINSize(void*, size_t* size) OK(*size = sizeof CUBIN)
int nvrtcGetCUBIN(void*, char* cubin) OK(memcpy(cubin, CUBIN, sizeof CUBIN))
int nvrtcDestroyProgram(void**) OK()

ncclResult_t ncclGetVersion(int* version) { return *version = 23007, ncclSuccess; }
const char* ncclGetErrorString(ncclResult_t error) { return error == ncclRemoteError ? "remote process exited or there was a network error" : "invalid usage"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  snprintf(id->internal, 64, "rowferry-simulator-%d-%u", getpid(), std::random_device()());
  sockaddr_un address = address_of(*id);
  listener = socket(AF_UNIX, SOCK_STREAM, 0);
  return bind(listener, (sockaddr*)&address, sizeof address) || listen(listener, 64) ? ncclSystemError : ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* out, int size, ncclUniqueId id, int rank, ncclConfig_t* settings) {
  require(settings->magic == NCCL_API_MAGIC && settings->size <= sizeof *settings && settings->maxCTAs == NCCL_CONFIG_UNDEF_INT, "the settings are malformed");
  require(settings->blocking == 0, "a communicator that blocks cannot be aborted while a call waits in it");
  ncclComm_t comm = *out = new ncclComm{rank, size, current()->gpu};
  comm->state = ncclInProgress;
  std::thread([=] { comm->connect_all(id); }).detach();
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  Inside inside(comm);
  return *state = comm->state, ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  unsafe_during_capture();
  require(!comm->is_aborted.exchange(true), "the communicator is aborted twice");
  require(!comm->calls_inside, "the communicator is aborted while a call is inside it");
  return aborts++, ncclSuccess;
}

ncclResult_t ncclGroupStart() { return group = {true}, ncclSuccess; }

// The group reaches its stream in the background, and a little later.
ncclResult_t ncclGroupEnd() {
  auto ended = std::exchange(group, {});
  ncclComm_t comm = ended.comm;
  require(comm && ended.sends.size() == ended.receives.size(), "the group is empty, or a send has no receive");
  Inside inside(comm);
  ncclResult_t state = ncclSuccess;
  if (!comm->state.compare_exchange_strong(state, ncclInProgress)) return state;
  std::thread([=] {
    do sleep_us(50); while (are_calls_stuck && !comm->is_aborted);
    if (comm->is_aborted) return;
    ended.stream->add([=] {
      for (const Work& collective : ended.collectives) collective();
      for (size_t turn = 0; turn < ended.sends.size(); turn++) {
        auto [data, bytes, peer] = ended.sends[turn];
        auto all = comm->exchange("send " + std::to_string(bytes) + " to " + std::to_string(peer), data, bytes);
        for (const Swap& receive : ended.receives)
          if (peer == comm->rank && !all.empty()) comm->deliver(all[receive.peer], receive.data);
      }
    });
    ncclResult_t running = ncclInProgress;
    comm->state.compare_exchange_strong(running, ncclSuccess);
  }).detach();
  return ncclInProgress;
}

ncclResult_t ncclSend(const void* data, size_t bytes, ncclDataType_t, int peer, ncclComm_t comm, CUstream stream) {
  group.sends.push_back({(void*)data, bytes, peer});
  return join_group(comm, stream, nullptr);
}

ncclResult_t ncclRecv(void* data, size_t bytes, ncclDataType_t, int peer, ncclComm_t comm, CUstream stream) {
  group.receives.push_back({data, bytes, peer});
  return join_group(comm, stream, nullptr);
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, CUstream stream) {
  bool is_integer = type == ncclInt32 || type == ncclInt64, is_wide = type == ncclInt64 || type == ncclFloat64;
  require(is_integer || type == ncclFloat32 || type == ncclFloat64, "NCCL would round a 16-bit sum at every hop");
  require(op == ncclSum || (is_integer && (op == ncclMin || op == ncclMax)), "NCCL may lose a NaN in this reduction");
  return join_group(comm, stream, [=] {
    auto all = comm->exchange("allreduce " + std::to_string(count * 100 + type * 10 + op), in, count * (is_wide ? 8 : 4));
    if (all.empty()) return;
    (is_integer ? is_wide ? reduce<int64_t> : reduce<int32_t> : is_wide ? reduce<double> : reduce<float>)(all, op);
    comm->deliver(all.back(), out);
  });
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t bytes, ncclDataType_t type, int root, ncclComm_t comm, CUstream stream) {
  require(type == ncclUint8 && root < comm->size, "this simulator broadcasts only bytes, from a rank");
  return join_group(comm, stream, [=] {
    auto all = comm->exchange("broadcast " + std::to_string(bytes) + " from " + std::to_string(root), in, comm->rank == root ? bytes : 0);
    if (!all.empty()) comm->deliver(all[root], out);
  });
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t bytes, ncclDataType_t type, ncclComm_t comm, CUstream stream) {
  require(type == ncclUint8, "this simulator gathers only bytes");
  return join_group(comm, stream, [=] {
    auto all = comm->exchange("allgather " + std::to_string(bytes), in, bytes);
    for (size_t rank = 0; rank < all.size(); rank++) comm->deliver(all[rank], (char*)out + rank * bytes);
  });
}

}  // extern "C"
