// Glue is the small stock nodes between ours in an exported decoder. The CPU provider keeps them, so a step
// plan needs its own way to run them, with the same bits.
#pragma once

#include "ep/graph_node.h"
#include "nodes/runnable.h"

namespace catlass::ep {

// Owns the glue of one session.
class Glue {
 public:
  // Tells step plans how to run a node. One that we have taken, or that is no glue, gets no adapter here.
  void offer(const GraphNode& node, bool is_taken, const Options& options, SessionRecord& session);

 private:
  std::map<std::string, std::shared_ptr<Runnable>> nodes_;    // by their first outputs
  std::map<std::string, std::shared_ptr<Adapter>> sessions_;  // by their models
};

}  // namespace catlass::ep
