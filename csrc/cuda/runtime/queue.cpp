#include "cuda/runtime/queue.h"

#include <utility>

namespace catlass::cuda {
namespace {

// The GPU starts early, and each segment keeps it busy while the host prepares the next.
constexpr size_t kSegmentLaunches[] = {16, 32, 48, 72, 112, 176, 256};
// Fewer are not worth a graph, unless they end a longer series.
constexpr size_t kFewestReplayed = 8;
constexpr size_t kMostStagedBytes = 32 << 20;

bool is_full(const Segment& segment, size_t place) {
  return segment.launches.size() >= kSegmentLaunches[std::min(place, std::size(kSegmentLaunches) - 1)];
}

void launch_alone(const Launch& launch, void* parameter, cudaStream_t stream) {
  cudaLaunchAttribute overlap = {};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {launch.blocks, launch.threads, launch.shared_bytes, stream, &overlap, 1};
  check(cudaLaunchKernelExC(&config, launch.function, &parameter), "launching a kernel");
}

}  // namespace

Queue& Queue::get() {
  // Never destroyed, since tensors may outlive it at exit.
  static Queue& queue = *new Queue;
  return queue;
}

Queue::Queue() {
  cudaDeviceProp device = {};
  if (const cudaError_t error = cudaGetDeviceProperties(&device, 0); error != cudaSuccess) {
    fail("backend=cuda needs an NVIDIA GPU and a driver for CUDA 13, but CUDA says: ",
         cudaGetErrorString(error));
  }
  if (device.major != 9) {
    fail("backend=cuda needs a Hopper GPU (compute capability 9.0), but the first GPU is an ", device.name,
         " (", device.major, ".", device.minor, "); CUDA_VISIBLE_DEVICES chooses another");
  }
  state.name = device.name;
  multiprocessors = device.multiProcessorCount;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
}

void Queue::add(Launch launch, const void* parameter) {
  const auto [limit, is_new] = shared_limits_.try_emplace(launch.function, 0);
  // Kernels can share a multiprocessor only if they divide its memory alike.
  if (is_new) {
    check(cudaFuncSetAttribute(launch.function, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared),
          "loading a kernel");
  }
  if (launch.shared_bytes > limit->second) {
    check(cudaFuncSetAttribute(launch.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               launch.shared_bytes),
          "loading a kernel");
    limit->second = launch.shared_bytes;
  }
  launch.first_byte = pending_.parameters.size();
  const char* bytes = static_cast<const char*>(parameter);
  pending_.parameters.insert(pending_.parameters.end(), bytes, bytes + launch.bytes);
  pending_.launches.push_back(launch);
  if (is_full(pending_, place_)) start();
}

void Queue::start() {
  if (pending_.launches.empty()) return;
  Segment segment = std::exchange(pending_, {});
  staging_.send(stream);
  const int place = place_++;
  const bool continues = std::exchange(was_full_, is_full(segment, place));
  if ((continues || segment.launches.size() >= kFewestReplayed) && graphs_.replay(place, segment, stream)) {
    state.replayed_kernels += std::ssize(segment.launches);
    ++state.replayed_graphs;
    return;
  }
  for (const Launch& launch : segment.launches) launch_alone(launch, segment.parameter(launch), stream);
  state.launched_kernels += std::ssize(segment.launches);
}

void Queue::wait() {
  start();
  check(cudaStreamSynchronize(stream), "running kernels");
  // Within another turn, tables may still be waiting for their kernel to be queued.
  if (turns_ <= 1) staging_.reset();
}

Turn::Turn() : queue_(Queue::get()), lock_(queue_.mutex_) {
  if (queue_.turns_ == 0 && queue_.staging_.used() > kMostStagedBytes) queue_.wait();
  ++queue_.turns_;
}

}  // namespace catlass::cuda
