// A stand-in for the CUDA runtime: devices, memory, streams, events and graphs, all on the host.
// Work is done when it is queued. Clocks keep track of the order that real streams would promise.

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <memory>
#include <mutex>
#include <set>
#include <sstream>
#include <utility>

#include "races.h"
#include "rehearsal.h"

using namespace rehearsal;
using Lock = std::lock_guard<std::recursive_mutex>;

struct CUgraph_st {
  struct Node {
    const char* name;
    std::vector<Span> spans;
    std::function<void()> work;
  };
  std::vector<Node> nodes;
  unsigned long long id = 0;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  const void* thread = nullptr;       // that began the capture
  std::vector<cudaStream_t> streams;  // that are in it; the first began it
  bool is_invalid = false;
  size_t size = 0;                    // with the ops that counts mode doesn't compute
};

struct CUstream_st {
  int device = 0, priority = 0;
  int index = -1;  // in clocks; given at the first use, as torch makes streams by the hundred
  Clock clock;
  cudaGraph_t capture = nullptr;
};

struct CUevent_st {
  int device = 0;
  Clock clock;
  unsigned long long capture = 0;
  std::chrono::steady_clock::time_point time;
};

namespace {

double setting(const char* name, double otherwise) {
  const char* text = getenv((std::string("CUDA_REHEARSAL_") + name).c_str());
  return text ? atof(text) : otherwise;
}

struct LateCopy {
  Access arrival;
  char* destination;
  std::string bytes;
};

struct Machine {
  Machine() {
    const int total = std::min<int>(setting("GPUS", 2), kMaxDevices);
    if (const char* visible = getenv("CUDA_VISIBLE_DEVICES")) {
      std::istringstream list(visible);
      for (int card; list >> card && card >= 0 && card < total; list.ignore())
        cards.push_back(card);
    } else {
      for (int card = 0; card < total; card++) cards.push_back(card);
    }
    cards.resize(std::min<size_t>(cards.size(), total));
    for (int device = 0; device < kMaxDevices; device++) {
      default_streams[device].device = device;
      capacity[device] = setting("MEMORY_GIB", 40) * (1 << 30);
    }
  }

  const bool has_values = setting("VALUES", 1), has_peers = setting("PEERS", 1);
  const bool checks_order = has_values && setting("ORDER", 1);
  std::vector<int> cards;
  std::atomic<int64_t> counters[kMaxDevices][kCounters] = {};

  std::recursive_mutex mutex;  // guards all below, and streams, events and graphs
  size_t capacity[kMaxDevices], used[kMaxDevices] = {};
  std::map<const void*, size_t> blocks, pinned;
  CUstream_st default_streams[kMaxDevices];
  std::vector<cudaStream_t> streams;  // by index
  Clock host;                         // what any thread has waited for
  History history;
  std::list<LateCopy> late_copies;
  std::set<cudaGraph_t> captures;
  unsigned long long last_capture = 0;
};

Machine& machine() {
  static auto* one = new Machine;  // never destroyed: torch calls in while the process exits
  return *one;
}

thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
thread_local DryRun* dry_run = nullptr;
thread_local struct {
  dim3 grid, block;
  size_t shared;
  cudaStream_t stream;
} pending_launch;

cudaError_t fail(cudaError_t error) { return last_error = error; }
bool exists(int device) { return device >= 0 && device < device_count(); }

// Most calls make a context on the current device, which on a real one takes memory and time.
int use_device() {
  auto& made = machine().counters[current_device][kContexts];
  if (!made) made = 1;
  return current_device;
}

cudaStream_t resolve(cudaStream_t stream) { return stream_on(use_device(), stream); }

std::string describe(cudaStream_t stream) {
  const bool is_default = stream == &machine().default_streams[stream->device];
  return (is_default ? "the default stream" : "side stream " + std::to_string(stream->index)) +
         " of cuda:" + std::to_string(stream->device);
}

// Calls that may wait are refused during a capture, by its mode and the thread's, and spoil it.
bool is_unsafe_now() {
  Lock lock(machine().mutex);
  bool is_unsafe = false;
  for (auto graph : machine().captures) {
    const bool is_mine = graph->thread == &capture_mode;
    if (capture_mode == cudaStreamCaptureModeRelaxed || graph->mode == cudaStreamCaptureModeRelaxed)
      continue;
    if (is_mine || (capture_mode == cudaStreamCaptureModeGlobal && graph->mode == capture_mode))
      is_unsafe = graph->is_invalid = true;
  }
  return is_unsafe;
}

template <class Condition>
void deliver_if(Condition is_due) {
  machine().late_copies.remove_if([&](const LateCopy& copy) {
    return is_due(copy) && memcpy(copy.destination, copy.bytes.data(), copy.bytes.size());
  });
}

void host_has_seen(const Clock& clock) {
  merge(machine().host, clock);
  deliver_if([](const LateCopy& copy) { return copy.arrival.precedes(machine().host); });
}

cudaError_t finish(cudaStream_t stream) {
  Lock lock(machine().mutex);
  if (stream->capture) stream->capture->is_invalid = true;
  if (stream->capture || is_unsafe_now()) return fail(cudaErrorStreamCaptureUnsupported);
  host_has_seen(stream->clock);
  return cudaSuccess;
}

cudaError_t finish(int device) {
  Lock lock(machine().mutex);
  for (auto graph : machine().captures)
    if (graph->streams[0]->device == device) return finish(graph->streams[0]);
  for (auto stream : machine().streams)
    if (stream->device == device) host_has_seen(stream->clock);
  return cudaSuccess;
}

bool is_pinned(const void* pointer) {
  Lock lock(machine().mutex);
  auto block = machine().pinned.upper_bound(pointer);
  if (block == machine().pinned.begin()) return false;
  --block;
  return pointer < static_cast<const char*>(block->first) + block->second;
}

void* map(size_t size) {
  constexpr int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  return memory == MAP_FAILED ? nullptr : memory;
}

cudaError_t report(const std::string& race) {
  if (race.empty()) return cudaSuccess;
  complain(race);
  return fail(cudaErrorIllegalState);
}

// A copy or a fill.
cudaError_t transfer(cudaStream_t stream, const char* name, std::vector<Span> spans,
                     std::function<void()> work) {
  stream = resolve(stream);
  count(stream->device, kCopies);
  if (!dry_run) return report(submit(enqueue(stream), name, std::move(spans), std::move(work)));
  dry_run->last = enqueue(stream);
  return cudaSuccess;
}

cudaError_t launch_grid(dim3 grid, dim3 block, cudaStream_t stream) {
  const size_t threads = size_t(block.x) * block.y * block.z;
  if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535 || !threads ||
      threads > 1024)
    return fail(cudaErrorInvalidConfiguration);
  return cudaError_t(launch(stream));
}

// torch reads the properties as it starts CUDA, which is after it has registered its kernels and
// before it runs one. So this reaches subprocesses too, whatever their PYTHONPATH.
void redirect_kernels() {
  static const bool once [[maybe_unused]] = [] {
    const char* path = getenv("CUDA_REHEARSAL_KERNELS");
    void* library = path ? dlopen(path, RTLD_NOW) : nullptr;
    if (!library) {
      complain(path ? dlerror() : "start this program through `run`");
      abort();
    }
    reinterpret_cast<void (*)()>(dlsym(library, "rehearsal_redirect"))();
    return true;
  }();
}

}  // namespace

namespace rehearsal {

void count(int device, Counter counter, int64_t amount) {
  machine().counters[device][counter].fetch_add(amount, std::memory_order_relaxed);
}

bool computes_values() { return machine().has_values; }
int device_count() { return machine().cards.size(); }
void complain(const std::string& message) {
  fprintf(stderr, "cuda-rehearsal: %s\n", message.c_str());
}

DryRun::DryRun() : outer(dry_run) { dry_run = this; }
DryRun::~DryRun() { dry_run = outer; }
DryRun* DryRun::current() { return dry_run; }

cudaStream_t stream_on(int device, cudaStream_t stream) {
  const bool is_default = !stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
  return is_default ? &machine().default_streams[device] : stream;
}

int device_of_stream(cudaStream_t stream) { return stream->device; }

bool is_capturing(cudaStream_t stream) {
  Lock lock(machine().mutex);
  return stream->capture;
}

int launch(cudaStream_t stream) {
  stream = resolve(stream);
  if (stream->device != current_device) return fail(cudaErrorInvalidResourceHandle);
  if (!dry_run) {
    complain("a kernel was launched that has no stand-in on the CPU");
    return fail(cudaErrorNoKernelImageForDevice);
  }
  count(current_device, kLaunches);
  dry_run->last = enqueue(stream);
  return cudaSuccess;
}

Stamp enqueue(cudaStream_t stream) {
  if (!machine().checks_order) return {stream, {}};
  Lock lock(machine().mutex);
  if (stream->index < 0) {
    stream->index = machine().streams.size();
    machine().streams.push_back(stream);
  }
  merge(stream->clock, machine().host);
  stream->clock.resize(machine().streams.size());
  stream->clock[stream->index]++;
  return {stream, stream->clock};
}

std::string submit(const Stamp& stamp, const char* name, std::vector<Span> spans,
                   std::function<void()> work) {
  std::string race;
  {
    Lock lock(machine().mutex);
    if (auto graph = stamp.stream->capture) {
      graph->size++;
      if (work) graph->nodes.push_back({name, std::move(spans), std::move(work)});
      return race;
    }
    for (const Span& span : spans) {
      if (!machine().checks_order || !span.size) continue;
      if (device_of(span.begin) < 0) {
        deliver_now(span.begin, span.size);
        continue;
      }
      const size_t index = stamp.stream->index;
      Clock known = stamp.clock;
      known[index] = UINT32_MAX;  // threads that share a stream may get here in any order
      const auto rival = machine().history.touch(span, {name, index, stamp.clock[index]}, known);
      if (rival.name)
        race = std::string("race: ") + name + " on " + describe(stamp.stream) +
               (span.is_written ? " writes" : " reads") +
               " memory of cuda:" + std::to_string(device_of(span.begin)) +
               " without waiting for " + rival.name + " on " +
               describe(machine().streams[rival.stream]);
    }
  }
  work();
  return race;
}

void deliver_late(const Stamp& stamp, void* destination, size_t size) {
  Lock lock(machine().mutex);
  if (!machine().checks_order || !is_pinned(destination)) return;
  const size_t index = stamp.stream->index;
  const Access arrival{"copy", index, stamp.clock[index]};
  if (arrival.precedes(machine().host)) return;
  char* bytes = static_cast<char*>(destination);
  machine().late_copies.push_back({arrival, bytes, std::string(bytes, size)});
  memset(bytes, 0xFF, size);  // NaN, or -1
}

void deliver_now(const void* destination, size_t size) {
  Lock lock(machine().mutex);
  const char* begin = static_cast<const char*>(destination);
  deliver_if([&](const LateCopy& copy) {
    return copy.destination < begin + size && begin < copy.destination + copy.bytes.size();
  });
}

}  // namespace rehearsal

extern "C" {

// ---- For cuda_rehearsal.py

int64_t rehearsal_counter(int device, int counter) { return machine().counters[device][counter]; }
int rehearsal_device_count() { return device_count(); }
void rehearsal_set_memory(int device, size_t bytes) {
  Lock lock(machine().mutex);
  machine().capacity[device] = bytes;
}

// ---- Devices

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = current_device, cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
  return (*count = device_count()) ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaSetDevice(int device) {
  if (!exists(device)) return fail(cudaErrorInvalidDevice);
  current_device = device;
  use_device();
  return cudaSuccess;
}

// The limits are an A100's.
static cudaDeviceProp properties_of(int device) {
  static const int capability = setting("CAPABILITY", 8.0) * 10 + 0.5;
  cudaDeviceProp p{};
  strcpy(p.name, "Rehearsal GPU");
  p.uuid.bytes[15] = p.pciBusID = machine().cards[device] + 1;
  p.major = capability / 10, p.minor = capability % 10;
  p.totalGlobalMem = machine().capacity[device];
  p.multiProcessorCount = 108, p.warpSize = 32, p.unifiedAddressing = 1;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024, p.maxThreadsDim[2] = 64;
  p.maxGridSize[0] = INT32_MAX, p.maxGridSize[1] = p.maxGridSize[2] = 65535;
  p.maxThreadsPerMultiProcessor = 2048, p.maxBlocksPerMultiProcessor = 32;
  p.regsPerBlock = p.regsPerMultiprocessor = 65536, p.l2CacheSize = 40 << 20;
  p.sharedMemPerBlock = 48 << 10, p.sharedMemPerBlockOptin = 163 << 10;
  p.sharedMemPerMultiprocessor = 164 << 10;
  return p;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (!exists(device)) return fail(cudaErrorInvalidDevice);
  redirect_kernels();
  *properties = properties_of(device);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  if (!exists(device)) return fail(cudaErrorInvalidDevice);
  const cudaDeviceProp p = properties_of(device);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = p.major; break;
    case cudaDevAttrComputeCapabilityMinor: *value = p.minor; break;
    case cudaDevAttrMultiProcessorCount: *value = p.multiProcessorCount; break;
    case cudaDevAttrWarpSize: *value = p.warpSize; break;
    case cudaDevAttrMaxGridDimX: *value = p.maxGridSize[0]; break;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: *value = p.maxGridSize[1]; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = p.maxThreadsPerBlock; break;
    case cudaDevAttrMaxThreadsPerMultiProcessor: *value = p.maxThreadsPerMultiProcessor; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = p.sharedMemPerBlock; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = p.sharedMemPerBlockOptin; break;
    default: *value = 0;
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  if (!exists(device) || !exists(peer)) return fail(cudaErrorInvalidDevice);
  *can = machine().has_peers && device != peer;
  return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned) {
  const bool can = use_device() != peer && exists(peer) && machine().has_peers;
  return can ? cudaSuccess : fail(cudaErrorPeerAccessUnsupported);
}

cudaError_t cudaDeviceSynchronize() {
  count(use_device(), kSyncs);
  return finish(current_device);
}

// ---- Memory

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  Lock lock(machine().mutex);
  *total = machine().capacity[use_device()];
  *free = *total - std::min(*total, machine().used[current_device]);
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
  Lock lock(machine().mutex);
  if (is_unsafe_now()) return fail(cudaErrorStreamCaptureUnsupported);
  if (!size) return *pointer = nullptr, cudaSuccess;
  size_t free, total;
  cudaMemGetInfo(&free, &total);
  void* memory = size <= free ? map(size) : nullptr;
  if (!memory) return fail(cudaErrorMemoryAllocation);
  *pointer =
      reinterpret_cast<void*>(uintptr_t(memory) | uintptr_t(current_device + 1) << kTagShift);
  machine().used[current_device] += machine().blocks[*pointer] = size;
  count(current_device, kMallocs);
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  Lock lock(machine().mutex);
  if (!pointer) return use_device(), cudaSuccess;
  if (is_unsafe_now()) return fail(cudaErrorStreamCaptureUnsupported);
  const auto block = machine().blocks.extract(pointer);
  if (!block) return fail(cudaErrorInvalidValue);
  if (machine().captures.empty()) finish(device_of(pointer));  // as the real one does
  machine().used[device_of(pointer)] -= block.mapped();
  machine().history.forget(pointer, block.mapped());
  munmap(host_of(pointer), block.mapped());
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned) {
  Lock lock(machine().mutex);
  use_device();
  machine().pinned[pointer] = size;
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
  Lock lock(machine().mutex);
  const auto block = machine().pinned.extract(pointer);
  if (!block) return fail(cudaErrorHostMemoryNotRegistered);
  deliver_now(pointer, block.mapped());
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  if (is_unsafe_now()) return fail(cudaErrorStreamCaptureUnsupported);
  *pointer = aligned_alloc(4096, (size / 4096 + 1) * 4096);
  return *pointer ? cudaHostRegister(*pointer, size, 0) : fail(cudaErrorMemoryAllocation);
}

cudaError_t cudaFreeHost(void* pointer) {
  if (pointer && cudaHostUnregister(pointer)) return fail(cudaErrorInvalidValue);
  return free(pointer), cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  attributes->device = std::max(device_of(pointer), 0);
  attributes->type = device_of(pointer) >= 0 ? cudaMemoryTypeDevice
                     : is_pinned(pointer)    ? cudaMemoryTypeHost
                                             : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  const int source = device_of(from), target = device_of(to);
  if (source < 0 && target >= 0) count(target, kH2DBytes, size);
  if (source >= 0 && target != source) count(source, target < 0 ? kD2HBytes : kPeerBytes, size);
  if (dry_run && target < 0 && !is_capturing(resolve(stream))) {
    deliver_now(to, size);
    memset(to, 0, size);
    dry_run->is_blind = true;
  }
  return transfer(stream, "cudaMemcpy", {{from, size, false}, {to, size, true}},
                  [=] { memmove(host_of(to), host_of(from), size); });
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  const cudaError_t error = cudaMemcpyAsync(to, from, size, kind, nullptr);
  return error ? error : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  return transfer(stream, "cudaMemset", {{to, size, true}},
                  [=] { memset(host_of(to), value, size); });
}

cudaError_t cudaMemset(void* to, int value, size_t size) {
  return cudaMemsetAsync(to, value, size, nullptr);
}

// ---- Streams and events. Streams are all non-blocking, as torch's are, and are never freed.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -5, cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  return *stream = new CUstream_st{use_device(), priority}, cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return cudaStreamCreate(stream);
}
cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return cudaStreamCreateWithPriority(stream, 0, 0);
}
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return finish(resolve(stream)); }

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  return *priority = resolve(stream)->priority, cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  count(resolve(stream)->device, kSyncs);
  return finish(resolve(stream));
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return *event = new CUevent_st{use_device()}, cudaSuccess;
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return cudaEventCreate(event);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  Lock lock(machine().mutex);
  stream = resolve(stream);
  if (stream->device != event->device) return fail(cudaErrorInvalidResourceHandle);
  event->clock = stream->clock;
  event->capture = stream->capture ? stream->capture->id : 0;
  event->time = std::chrono::steady_clock::now();
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  Lock lock(machine().mutex);
  stream = resolve(stream);
  for (auto graph : machine().captures) {
    if (graph->id != event->capture || graph == stream->capture) continue;
    if (stream->capture || stream == stream_on(stream->device, nullptr)) {
      graph->is_invalid = true;
      return fail(stream->capture ? cudaErrorStreamCaptureMerge : cudaErrorStreamCaptureImplicit);
    }
    graph->streams.push_back(stream);
    stream->capture = graph;
  }
  if (stream->capture && !event->capture && event->time != decltype(event->time)()) {
    stream->capture->is_invalid = true;
    return fail(cudaErrorStreamCaptureIsolation);
  }
  merge(stream->clock, event->clock);
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  Lock lock(machine().mutex);
  if (event->capture) return fail(cudaErrorCapturedEvent);
  if (is_unsafe_now()) return fail(cudaErrorStreamCaptureUnsupported);
  host_has_seen(event->clock);
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  count(event->device, kSyncs);
  return cudaEventQuery(event);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
  return cudaSuccess;
}

// ---- Graphs

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph_out,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* edges) {
  Lock lock(machine().mutex);
  const cudaGraph_t graph = resolve(stream)->capture;
  *status = !graph              ? cudaStreamCaptureStatusNone
            : graph->is_invalid ? cudaStreamCaptureStatusInvalidated
                                : cudaStreamCaptureStatusActive;
  if (id && graph) *id = graph->id;
  if (graph_out) *graph_out = graph;
  if (edges) *edges = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  Lock lock(machine().mutex);
  stream = resolve(stream);
  if (stream == stream_on(stream->device, nullptr)) return fail(cudaErrorStreamCaptureUnsupported);
  if (stream->capture) return fail(cudaErrorIllegalState);
  stream->capture = new CUgraph_st{{}, ++machine().last_capture, mode, &capture_mode, {stream}};
  machine().captures.insert(stream->capture);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* result) {
  std::unique_ptr<CUgraph_st> graph;  // freed after the lock, as its nodes hold tensors
  Lock lock(machine().mutex);
  stream = resolve(stream);
  *result = nullptr;
  if (!stream->capture) return fail(cudaErrorIllegalState);
  if (stream->capture->streams[0] != stream) return fail(cudaErrorStreamCaptureUnmatched);
  if (stream->capture->mode != cudaStreamCaptureModeRelaxed &&
      stream->capture->thread != &capture_mode)
    return fail(cudaErrorStreamCaptureWrongThread);
  graph.reset(stream->capture);
  machine().captures.erase(graph.get());
  bool is_joined = true;
  for (auto member : graph->streams) {
    member->capture = nullptr;
    if (member->index >= 0)
      is_joined &=
          Access{"", size_t(member->index), member->clock[member->index]}.precedes(stream->clock);
  }
  if (graph->is_invalid) return fail(cudaErrorStreamCaptureInvalidated);
  if (!is_joined) return fail(cudaErrorStreamCaptureUnjoined);
  *result = graph.release();
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* size) {
  return nodes ? fail(cudaErrorNotSupported) : (*size = graph->size, cudaSuccess);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* copy, cudaGraph_t graph,
                                          unsigned long long) {
  return *copy = reinterpret_cast<cudaGraphExec_t>(new CUgraph_st(*graph)), cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  return cudaGraphDestroy(cudaGraph_t(graph));
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) try {
  const Stamp stamp = enqueue(resolve(stream));
  count(stamp.stream->device, kGraphLaunches);
  for (const auto& node : cudaGraph_t(graph)->nodes)
    if (const cudaError_t error = report(submit(stamp, node.name, node.spans, node.work)))
      return error;
  return cudaSuccess;
} catch (const std::exception& error) {
  complain(error.what());
  return fail(cudaErrorLaunchFailure);
}

// ---- Kernels

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  return pending_launch = {grid, block, shared, stream}, 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared,
                                       cudaStream_t* stream) {
  *grid = pending_launch.grid, *block = pending_launch.block;
  *shared = pending_launch.shared, *stream = pending_launch.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  return *kernel = function, cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t,
                               cudaStream_t stream) {
  return launch_grid(grid, block, stream);
}

cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t,
                             cudaStream_t stream) {
  return launch_grid(grid, block, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* launch, const void*, void**) {
  return launch_grid(launch->gridDim, launch->blockDim, launch->stream);
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  const cudaDeviceProp p = properties_of(use_device());
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = p.major * 10 + p.minor;
  attributes->maxThreadsPerBlock = p.maxThreadsPerBlock, attributes->numRegs = 32;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return *blocks = 2, cudaSuccess;
}

}  // extern "C"
