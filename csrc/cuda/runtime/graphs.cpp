#include "cuda/runtime/graphs.h"

#include <cstring>

#include "cuda/runtime/check.h"

namespace catlass::cuda {
namespace {

constexpr size_t kMostGraphs = 256;

cudaKernelNodeParams node_of(const Launch& launch, void** parameter) {
  return {const_cast<void*>(launch.function),
          launch.blocks,
          launch.threads,
          launch.shared_bytes,
          parameter,
          nullptr};
}

}  // namespace

Graphs::Graph::~Graph() {
  if (executable) cudaGraphExecDestroy(executable);
  if (graph) cudaGraphDestroy(graph);
}

void Graphs::Graph::build(Segment& segment) {
  constexpr const char* kDoing = "building a graph";
  check(cudaGraphCreate(&graph, 0), kDoing);
  cudaGraphEdgeData overlap = {};
  overlap.from_port = cudaGraphKernelNodePortProgrammatic;
  overlap.type = cudaGraphDependencyTypeProgrammatic;
  for (const Launch& launch : segment.launches) {
    void* parameter = segment.parameter(launch);
    const cudaKernelNodeParams node = node_of(launch, &parameter);
    check(cudaGraphAddKernelNode(&nodes.emplace_back(), graph, nullptr, 0, &node), kDoing);
    if (nodes.size() > 1)
      check(cudaGraphAddDependencies(graph, &nodes.end()[-2], &nodes.back(), &overlap, 1), kDoing);
  }
  check(cudaGraphInstantiate(&executable, graph), kDoing);
}

void Graphs::Graph::update(Segment& segment) {
  for (size_t index = 0; index < nodes.size(); ++index) {
    const Launch &launch = segment.launches[index], &old = current.launches[index];
    void* parameter = segment.parameter(launch);
    if (launch.blocks == old.blocks && launch.threads == old.threads &&
        launch.shared_bytes == old.shared_bytes &&
        std::memcmp(parameter, current.parameter(old), launch.bytes) == 0)
      continue;
    const cudaKernelNodeParams node = node_of(launch, &parameter);
    check(cudaGraphExecKernelNodeSetParams(executable, nodes[index], &node), "updating a graph");
  }
}

bool Graphs::replay(int place, Segment& segment, cudaStream_t stream) {
  if (seen_.size() >= kMostGraphs) seen_.clear();
  std::vector<const void*> functions;
  for (const Launch& launch : segment.launches) functions.push_back(launch.function);
  const auto [entry, is_new] = seen_.try_emplace({place, std::move(functions)});
  if (is_new) return false;
  // Taken out, so that a failure leaves no half-updated graph behind.
  std::unique_ptr<Graph> graph = std::move(entry->second);
  if (graph) {
    graph->update(segment);
  } else {
    (graph = std::make_unique<Graph>())->build(segment);
  }
  graph->current = segment;
  check(cudaGraphLaunch(graph->executable, stream), "launching a graph");
  entry->second = std::move(graph);
  return true;
}

}  // namespace catlass::cuda
