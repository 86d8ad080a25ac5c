// What a session decided for each node, and what has run since.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>

namespace catlass {

struct NodeRecord {
  std::string name;
  std::string op_type;
  std::string output;   // the first; node names may be empty
  std::string kernel;   // empty if the node was left to another provider
  std::string reason;   // why it was
  std::string refusal;  // claiming cannot fail, so it leaves its error here for kernel creation
  std::string isa;
  std::string compute;
  std::atomic<int64_t> packed_bytes = 0;
  std::atomic<int64_t> runs = 0;
};

class SessionRecord {
 public:
  // Finds or adds a node. The reference lasts as long as this record.
  NodeRecord& node(const std::string& name, const std::string& op_type, const std::string& output);
  std::string to_json() const;

  // onnxruntime gives Python no handle on a provider, but builds sessions on the caller's thread. So Python
  // starts a record on that thread, and the provider writes to whichever is current.
  static void set_current(std::shared_ptr<SessionRecord> record);
  static std::shared_ptr<SessionRecord> current();

 private:
  mutable std::mutex mutex_;
  std::deque<NodeRecord> nodes_;
  std::map<std::pair<std::string, std::string>, NodeRecord*> by_name_;
};

}  // namespace catlass
