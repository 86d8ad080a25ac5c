// The Python module's part for csrc/sampling/.
#pragma once

#include "python/asking.h"

namespace catlass::python {

inline std::span<const float> row_of(const Floats& logits) {
  if (logits.ndim() != 1) throw py::value_error("logits must be one row");
  return span_of(logits);
}

// What a CatlassTokens receives.
using Tokens = std::pair<float, std::vector<std::pair<int32_t, double>>>;

inline auto storing_in(Tokens& tokens) {
  return [&tokens](float largest, std::span<const sampling::Scored> found) {
    tokens.first = largest;
    for (const auto& [token, score] : found) tokens.second.emplace_back(token, score);
  };
}

// These calls keep the interpreter's lock, since getting it back could take longer than they do.
class Sampler {
 public:
  Sampler(uint64_t key, double temperature, int64_t top_k, double top_p, double min_p,
          float repetition_penalty, float presence_penalty, float frequency_penalty,
          const std::map<int64_t, float>& biases, const std::vector<int64_t>& prompt,
          const std::string& isa) {
    const sampling::Settings settings = {
        key,   temperature, {top_k, top_p, min_p}, repetition_penalty, presence_penalty, frequency_penalty,
        biases};
    ask(catlass_sampler_create, settings, prompt, isa, handle_);
  }

  Tokens choose(const Floats& logits, std::string_view allowed, int64_t position, int64_t count) const {
    Tokens tokens;
    ask(catlass_sampler_choose, handle_, row_of(logits), span_of(allowed), position, count,
        storing_in(tokens));
    return tokens;
  }

  void add(int64_t token) const { ask(catlass_sampler_add, handle_, token); }

 private:
  CatlassSampler handle_;
};

inline Tokens log_probabilities(const Floats& logits, int32_t token, int64_t count, const std::string& isa) {
  Tokens tokens;
  ask(catlass_log_probabilities, row_of(logits), token, count, isa, storing_in(tokens));
  return tokens;
}

inline void bind_sampling(py::module_& module) {
  module.def("log_probabilities", log_probabilities);
  py::class_<Sampler>(module, "Sampler")
      .def(py::init<uint64_t, double, int64_t, double, double, float, float, float,
                    const std::map<int64_t, float>&, const std::vector<int64_t>&, const std::string&>(),
           py::arg("key"), py::arg("temperature"), py::arg("top_k"), py::arg("top_p"), py::arg("min_p"),
           py::arg("repetition_penalty"), py::arg("presence_penalty"), py::arg("frequency_penalty"),
           py::arg("biases"), py::arg("prompt"), py::arg("isa"))
      .def("choose", &Sampler::choose)
      .def("add", &Sampler::add);
}

}  // namespace catlass::python
