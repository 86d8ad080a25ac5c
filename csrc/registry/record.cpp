#include "registry/record.h"

#include "core/json.h"

namespace catlass {
namespace {

thread_local std::weak_ptr<SessionRecord> current_record;

// We claimed the node, but onnxruntime never asked for its kernel.
bool was_taken_away(const NodeRecord& node) {
  return node.kernel.empty() && node.reason.empty() && node.fused_into.empty();
}

}  // namespace

NodeRecord& SessionRecord::node(const std::string& name, const std::string& op_type,
                                const std::string& output) {
  const std::lock_guard lock(mutex_);
  NodeRecord*& record = by_name_[{name, output}];
  if (!record) {
    record = &nodes_.emplace_back();
    record->name = name;
    record->output = output;
  }
  record->op_type = op_type;
  record->round = round_;
  return *record;
}

void SessionRecord::mark_present(const std::string& name, const std::string& output) {
  const std::lock_guard lock(mutex_);
  if (const auto found = by_name_.find({name, output}); found != by_name_.end())
    found->second->round = round_;
}

void SessionRecord::end_round() {
  const std::lock_guard lock(mutex_);
  ++round_;
}

std::vector<const NodeRecord*> SessionRecord::nodes() const {
  const std::lock_guard lock(mutex_);
  std::vector<const NodeRecord*> present;
  for (const NodeRecord& node : nodes_) {
    if (!was_taken_away(node) || node.round + 1 >= round_) present.push_back(&node);
  }
  return present;
}

std::string SessionRecord::to_json() const {
  return json::array(nodes(), [](const NodeRecord* record) {
    const NodeRecord& node = *record;
    const std::string reason =
        was_taken_away(node) ? "onnxruntime fused it with its neighbours" : node.reason;
    return json::object({{"name", json::quote(node.name)},
                         {"op_type", json::quote(node.op_type)},
                         {"output", json::quote(node.output)},
                         {"kernel", json::quote(node.kernel)},
                         {"reason", json::quote(reason)},
                         {"rule", json::quote(node.rule)},
                         {"asked", json::quote(node.asked)},
                         {"note", json::quote(node.note)},
                         {"fused_into", json::quote(node.fused_into)},
                         {"signature", json::quote(node.signature)},
                         {"nanoseconds", std::to_string(node.nanoseconds.load())},
                         {"operations", std::to_string(node.operations.load())},
                         {"bytes_read", std::to_string(node.bytes_read.load())},
                         {"lanes", std::to_string(node.lanes.load())},
                         {"evenness", concat(node.evenness.load())},
                         {"rows", std::to_string(node.rows.load())},
                         {"error", node.error < 0 ? "null" : concat(node.error.load())},
                         {"isa", json::quote(node.isa)},
                         {"compute", json::quote(node.compute)},
                         {"weights_rule", json::quote(node.weights_rule)},
                         {"weights_asked", json::quote(name_of(node.weights_asked))},
                         {"weights_note", json::quote(node.weights_note)},
                         {"weights", json::quote(node.weights ? name_of(*node.weights) : "")},
                         {"packed_bytes", std::to_string(node.packed_bytes.load())},
                         {"runs", std::to_string(node.runs.load())}});
  });
}

bool SessionRecord::is_first(const std::string& signature) {
  const std::lock_guard lock(mutex_);
  return signatures_.insert(signature).second;
}

void SessionRecord::set_producer(const std::string& value, std::weak_ptr<const Runnable> node) {
  const std::lock_guard lock(mutex_);
  producers_[value] = std::move(node);
}

std::shared_ptr<const Runnable> SessionRecord::producer(const std::string& value) const {
  const std::lock_guard lock(mutex_);
  const auto found = producers_.find(value);
  return found == producers_.end() ? nullptr : found->second.lock();
}

void SessionRecord::set_current(std::shared_ptr<SessionRecord> record) { current_record = record; }

std::shared_ptr<SessionRecord> SessionRecord::current() {
  const auto record = current_record.lock();
  return record ? record : std::make_shared<SessionRecord>();
}

}  // namespace catlass
