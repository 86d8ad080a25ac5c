// What a session decided for each node, and what has run since.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/executor.h"
#include "ops/precision.h"

namespace catlass {

struct Runnable;

struct NodeRecord {
  std::string name;
  std::string op_type;
  std::string output;      // the first; node names may be empty
  std::string kernel;      // empty if the node was left to another provider
  std::string reason;      // why it was
  std::string rule;        // the key of the rule that counts for it, if any
  std::string asked;       // that rule's kernel
  std::string note;        // why a kernel that a rule asks for does not run it
  std::string refusal;     // claiming cannot fail, so it leaves its error here for compilation
  std::string fused_into;  // the node whose kernel does this one's work
  std::string signature;   // equal for nodes that differ only in their weights' values
  std::string isa;
  std::string compute;
  std::string weights_rule;                      // the key of the option that sets its precision, if any
  Precision weights_asked = Precision::kStored;  // by that option
  std::string weights_note;                      // why it keeps its stored precision all the same
  std::optional<Precision> weights;              // what it runs in; unset if no option could change that
  int round = 0;                                 // the last in which onnxruntime showed the node
  std::atomic<int64_t> packed_bytes = 0;
  std::atomic<int64_t> runs = 0;
  std::atomic<int64_t> nanoseconds = 0;  // these three add up over all runs
  std::atomic<int64_t> operations = 0;
  std::atomic<int64_t> bytes_read = 0;
  std::atomic<int64_t> lanes = 0;    // of the last parallel step
  std::atomic<double> evenness = 0;  // of that step, under the option _weigh
  std::atomic<int64_t> rows = 0;     // of the first input in the last run, under the option _check
  std::atomic<float> error = -1;     // the largest that the option _check has seen, if any

  const std::string& label() const { return name.empty() ? output : name; }
  Precision allowed_precision() const { return weights_note.empty() ? weights_asked : Precision::kStored; }

  void add(Cost cost) {
    operations.fetch_add(cost.operations, std::memory_order_relaxed);
    bytes_read.fetch_add(cost.bytes, std::memory_order_relaxed);
  }
};

class SessionRecord {
 public:
  // Finds or adds a node. The reference lasts as long as this record.
  NodeRecord& node(const std::string& name, const std::string& op_type, const std::string& output);
  // onnxruntime shows the graph in several rounds, the first perhaps before its basic optimizations. A node
  // that we claim and that is gone by the last round is no part of the session.
  void mark_present(const std::string& name, const std::string& output);
  void end_round();
  // The nodes that are part of the session.
  std::vector<const NodeRecord*> nodes() const;
  std::string to_json() const;
  // True only for the first node with this signature.
  bool is_first(const std::string& signature);

  // For step plans: the node that computes a value, or null. Its owner decides how long it lasts.
  void set_producer(const std::string& value, std::weak_ptr<const Runnable> node);
  std::shared_ptr<const Runnable> producer(const std::string& value) const;

  // onnxruntime gives Python no handle on a provider, but builds sessions on the caller's thread. So Python
  // starts a record on that thread, and the provider writes to whichever is current.
  static void set_current(std::shared_ptr<SessionRecord> record);
  static std::shared_ptr<SessionRecord> current();

 private:
  mutable std::mutex mutex_;
  std::deque<NodeRecord> nodes_;
  int round_ = 0;
  std::set<std::string> signatures_;
  std::map<std::string, std::weak_ptr<const Runnable>> producers_;
  std::map<std::pair<std::string, std::string>, NodeRecord*> by_name_;
};

}  // namespace catlass
