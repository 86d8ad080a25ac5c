// A graph node and one run of it, free of onnxruntime's types.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/executor.h"
#include "core/tensor.h"
#include "ops/precision.h"
#include "registry/suggest.h"

namespace catlass {

using Integers = std::vector<int64_t>;
using AttributeValue = std::variant<int64_t, float, std::string, Integers>;

// What is known of an input before any run. Only a constant has data, and only until it is packed.
struct StaticInput : Tensor {
  bool has_shape = false;
  bool constant = false;
  std::string name = {};                     // in the graph
  std::shared_ptr<const void> storage = {};  // holds a constant's data if onnxruntime does not
};

struct Node {
  std::string name;
  std::vector<StaticInput> inputs;
  std::vector<std::string> outputs;  // empty names are outputs left out
  std::vector<DType> output_types;
  std::map<std::string, AttributeValue> attributes;
  Precision precision = Precision::kStored;  // what the option `weights` and its rules allow

  const StaticInput& input(size_t index) const {
    static const StaticInput absent;
    return index < inputs.size() ? inputs[index] : absent;
  }
  bool has_output(size_t index) const { return index < outputs.size() && !outputs[index].empty(); }

  int64_t integer(const char* key) const { return std::get<int64_t>(attributes.at(key)); }
  float real(const char* key) const { return std::get<float>(attributes.at(key)); }
  const std::string& text(const char* key) const { return std::get<std::string>(attributes.at(key)); }
  const Integers& list(const char* key) const { return std::get<Integers>(attributes.at(key)); }
  bool flag(const char* key) const {
    const int64_t value = integer(key);
    if (value != 0 && value != 1) fail("attribute ", key, " is ", value, ", but must be 0 or 1");
    return value == 1;
  }
  // The place of a string attribute's value among `names`.
  int choice(const char* key, std::span<const char* const> names) const {
    const auto found = std::find(names.begin(), names.end(), text(key));
    if (found != names.end()) return static_cast<int>(found - names.begin());
    fail("attribute ", key, " is '", text(key), "'; ", suggest(text(key), {names.begin(), names.end()}));
  }
};

class Call : public Executor {
 public:
  virtual Tensor input(size_t index) const = 0;
  virtual void* output(size_t index, const Shape& shape) const = 0;
  // For profiles.
  virtual void report(Cost) const {}

 protected:
  ~Call() = default;
};

template <class T>
std::span<const std::byte> memory_of(const T& object) {
  return {reinterpret_cast<const std::byte*>(&object), sizeof object};
}

// Turns a node's inputs into the arguments of a kernel. Runs may be concurrent.
class Adapter {
 public:
  virtual ~Adapter() = default;
  // Offered each constant input in turn. True means that it was packed and the original may go.
  virtual bool prepack(size_t) { return false; }
  virtual void run(const Call& call) const = 0;
  // The small things that each run reads, which a caller may fetch into the cache beforehand.
  virtual std::vector<std::span<const std::byte>> own_memory() const { return {}; }
  virtual int64_t packed_bytes() const { return 0; }
  virtual const char* compute() const { return "fp32"; }
  // What it makes of the node's `precision`. Nothing if it ignores that.
  virtual std::optional<Precision> precision() const { return {}; }
};

}  // namespace catlass
