// Replays a segment as a CUDA graph once the same kernels have come twice in the same place of a run.
#pragma once

#include <map>
#include <memory>

#include "cuda/runtime/launch.h"

namespace catlass::cuda {

class Graphs {
 public:
  // False if the caller must launch the kernels itself.
  bool replay(int place, Segment& segment, cudaStream_t stream);

 private:
  struct Graph {
    ~Graph();
    void build(Segment& segment);
    void update(Segment& segment);

    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    std::vector<cudaGraphNode_t> nodes;
    Segment current;
  };

  std::map<std::pair<int, std::vector<const void*>>, std::unique_ptr<Graph>> seen_;
};

}  // namespace catlass::cuda
