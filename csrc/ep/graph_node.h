// A node as the provider sees it while claiming.
#pragma once

#include <vector>

#include "ep/ort.h"

namespace catlass::ep {

struct GraphNode {
  const OrtApi& api;
  const OrtNode* handle;

  static std::vector<GraphNode> all(const OrtApi& api, const OrtGraph* graph);

  std::string name() const;
  std::string domain() const;
  std::string op_type() const;
  std::vector<std::string> output_names() const;
  std::vector<std::string> attribute_names() const;
};

}  // namespace catlass::ep
