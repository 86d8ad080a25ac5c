#include "registry/options.h"

#include <sched.h>

#include <charconv>
#include <thread>

#include "cpu/isa.h"
#include "registry/suggest.h"

namespace catlass {
namespace {

constexpr int kMaxThreads = 1024;

void check_choice(const std::string& key, const std::string& value, const std::vector<std::string>& valid) {
  if (std::find(valid.begin(), valid.end(), value) != valid.end()) return;
  fail("option ", key, " is '", value, "'; ", suggest(value, valid));
}

int parse_threads(const std::string& value) {
  int threads = 0;
  const auto [end, error] = std::from_chars(value.data(), value.data() + value.size(), threads);
  if (error != std::errc() || end != value.data() + value.size() || threads < 1 || threads > kMaxThreads) {
    fail("option threads is '", value, "', but must be a whole number from 1 to ", kMaxThreads);
  }
  return threads;
}

[[noreturn]] void fail_unknown(const std::string& key) {
  std::vector<std::string> keys;
  for (const OptionHelp& option : Options::help()) keys.push_back(option.key);
  fail("unknown option '", key, "'; ", suggest(key, keys));
}

}  // namespace

int affinity_count() {
#ifdef __linux__
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof cpus, &cpus) == 0) return CPU_COUNT(&cpus);
#endif
  return std::clamp<int>(std::thread::hardware_concurrency(), 1, kMaxThreads);
}

std::vector<OptionHelp> Options::help() {
  return {
      {"backend", "cpu", "where kernels run"},
      {"isa", concat("auto, ", join(cpu::available_isas())), "the instruction set; auto takes the last"},
      {"compute", "auto, fp32, int8", "how activations meet quantized weights; auto follows each node"},
      {"threads", concat("1 to ", kMaxThreads), "the size of onnxruntime's pool, which a plugin cannot see"},
  };
}

Options Options::parse(const OptionMap& given) {
  Options options;
  options.isa = cpu::resolve_isa("auto");
  options.threads = affinity_count();
  for (const auto& [key, value] : given) {
    if (key == "backend") {
      check_choice(key, value, {"cpu"});
    } else if (key == "isa") {
      options.isa = cpu::resolve_isa(value);
    } else if (key == "compute") {
      check_choice(key, value, {"auto", "fp32", "int8"});
      if (value != "auto") options.compute = value == "int8" ? Compute::kInt8 : Compute::kFp32;
    } else if (key == "threads") {
      options.threads = parse_threads(value);
    } else {
      fail_unknown(key);
    }
  }
  return options;
}

}  // namespace catlass
