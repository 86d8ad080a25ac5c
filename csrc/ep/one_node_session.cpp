#include "ep/one_node_session.h"

#include <mutex>

#include "core/buffer.h"
#include "ep/read.h"

namespace catlass::ep {
namespace {

// Protobuf's encoding of a field, by its number in onnx.proto. A message is its fields, end to end.
std::string varint(uint64_t value) {
  return value < 128 ? concat(static_cast<char>(value)) : static_cast<char>(value | 128) + varint(value >> 7);
}
std::string field(int number, int64_t value) { return varint(number << 3) + varint(value); }
std::string field(int number, const std::string& bytes) {
  return varint(number << 3 | 2) + varint(bytes.size()) + bytes;
}

std::string attribute_proto(const std::string& name, const AttributeValue& value) {
  enum { kName = 1, kInt = 3, kString = 4, kInts = 8, kType = 20, kIsInt = 2, kIsString = 3, kIsInts = 7 };
  std::string proto = field(kName, name);
  if (const auto* whole = std::get_if<int64_t>(&value))
    return proto + field(kType, kIsInt) + field(kInt, *whole);
  if (const auto* text = std::get_if<std::string>(&value))
    return proto + field(kType, kIsString) + field(kString, *text);
  for (const int64_t item : std::get<Integers>(value)) proto += field(kInts, item);
  return proto + field(kType, kIsInts);
}

std::string value_info_proto(const std::string& name, const GraphValue& value) {
  enum { kName = 1, kType = 2, kTensorType = 1, kElementType = 1 };
  const DType type = value.declared().dtype;
  if (size_of(type) == 0) decline("'", value.name(), "' is ", type);
  return field(kName, name) + field(kType, field(kTensorType, field(kElementType, static_cast<int>(type))));
}

// The model numbers its values: first the inputs, then the outputs.
class OneNodeSession final : public Adapter {
 public:
  explicit OneNodeSession(const GraphNode& node)
      : api_(*node.api),
        model_(one_node_model(node)),
        inputs_(node.inputs().size()),
        names_(inputs_ + node.outputs().size()) {
    for (size_t index = 0; index < names_.size(); ++index) names_[index] = std::to_string(index);
  }

  void run(const Call& call) const override {
    std::call_once(opened_, [this] { open(); });
    std::vector<const char*> names;
    for (const std::string& name : names_) names.push_back(name.c_str());
    std::vector<OrtValue*> values(names.size());
    const auto release = [&](auto* all) { std::ranges::for_each(*all, api_.ReleaseValue); };
    const std::unique_ptr<decltype(values), decltype(release)> owner(&values, release);
    for (size_t index = 0; index < inputs_; ++index) {
      const Tensor x = call.input(index);
      check(api_, api_.CreateTensorWithDataAsOrtValue(
                      host_.get(), const_cast<void*>(x.data), bytes_of(x), x.shape.begin(), x.shape.rank(),
                      static_cast<ONNXTensorElementDataType>(x.dtype), &values[index]));
    }
    const Owned<OrtStatus> error(api_.Run(session_.get(), nullptr, names.data(), values.data(), inputs_,
                                          &names[inputs_], names.size() - inputs_, &values[inputs_]),
                                 api_.ReleaseStatus);
    if (error) {
      // The caller knows the node's name, which onnxruntime's preamble lacks.
      constexpr std::string_view kPreambleEnd = "Status Message: ";
      const std::string_view message = api_.GetErrorMessage(error.get());
      const size_t found = message.find(kPreambleEnd);
      fail(found == message.npos ? message : message.substr(found + kPreambleEnd.size()));
    }
    for (size_t index = inputs_; index < values.size(); ++index) {
      const Tensor y = read_tensor(api_, values[index]);
      copy_bytes(call.output(index - inputs_, y.shape), y.data, bytes_of(y));
    }
  }

 private:
  static int64_t bytes_of(const Tensor& x) { return x.shape.count() * size_of(x.dtype); }

  void open() const {
    // This is the environment of the session that runs us, since a process has only one.
    const auto env = create(api_, api_.ReleaseEnv, api_.CreateEnv, ORT_LOGGING_LEVEL_FATAL, kProviderName);
    const auto options = create(api_, api_.ReleaseSessionOptions, api_.CreateSessionOptions);
    check(api_, api_.SetIntraOpNumThreads(options.get(), 1));
    check(api_, api_.SetSessionLogSeverityLevel(options.get(), ORT_LOGGING_LEVEL_FATAL));
    check(api_, api_.DisableMemPattern(options.get()));
    host_ =
        create(api_, api_.ReleaseMemoryInfo, api_.CreateCpuMemoryInfo, OrtDeviceAllocator, OrtMemTypeDefault);
    session_ = create(api_, api_.ReleaseSession, api_.CreateSessionFromArray, env.get(), model_.data(),
                      model_.size(), options.get());
  }

  const OrtApi& api_;
  const std::string model_;
  const size_t inputs_;
  std::vector<std::string> names_;
  mutable std::once_flag opened_;
  mutable Owned<OrtMemoryInfo> host_ = {nullptr, nullptr};
  mutable Owned<OrtSession> session_ = {nullptr, nullptr};
};

}  // namespace

std::string one_node_model(const GraphNode& node) {
  enum { kInput = 1, kOutput = 2, kOpType = 4, kAttribute = 5 };       // of a node
  enum { kNode = 1, kName = 2, kGraphInput = 11, kGraphOutput = 12 };  // of a graph
  enum { kIrVersion = 1, kGraph = 7, kOpset = 8, kOpsetVersion = 2 };  // of a model
  std::string proto = field(kOpType, node.op_type());
  std::string graph = field(kName, node.op_type());
  int count = 0;
  for (const bool is_input : {true, false}) {
    for (const GraphValue& value : is_input ? node.inputs() : node.outputs()) {
      const std::string name = std::to_string(count++);
      proto += field(is_input ? kInput : kOutput, name);
      graph += field(is_input ? kGraphInput : kGraphOutput, value_info_proto(name, value));
    }
  }
  for (const std::string& name : node.attribute_names())
    proto += field(kAttribute,
                   attribute_proto(name, read_attribute(*node.api, name, node.attribute(name.c_str()))));
  return field(kIrVersion, 10) + field(kOpset, field(kOpsetVersion, node.since_version())) +
         field(kGraph, graph + field(kNode, proto));
}

std::shared_ptr<Adapter> make_one_node_session(const GraphNode& node) {
  return std::make_shared<OneNodeSession>(node);
}

}  // namespace catlass::ep
