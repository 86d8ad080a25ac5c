// The Python module's part for csrc/guessing/.
#pragma once

#include "core/dtype.h"
#include "python/asking.h"

namespace catlass::python {

struct History {
  CatlassHistory handle;
  size_t length = 0;
};

class Guesser {
 public:
  Guesser(const std::map<std::string, py::array>& arrays, int64_t vocabulary, int64_t hidden_size,
          const CatlassOptions& options) {
    std::map<std::string, CatlassTensor> tensors;
    for (const auto& [name, array] : arrays)
      tensors[name] = tensor_of(static_cast<int>(type_of(array)), array);
    ask(catlass_guesser_create, tensors, vocabulary, hidden_size, options, handle_);
  }

  // `tokens` begins with those of the history. The tuples hold the like-named members of a Query, in order.
  // The call keeps the interpreter's lock, since getting it back could take longer than it does.
  py::list guess(History& history, const py::list& tokens, const Floats& hidden_state,
                 const std::vector<int32_t>& forced, std::string_view allowed,
                 std::tuple<int, float, bool> limits, std::tuple<float, uint64_t, int64_t> sampling) const {
    std::vector<int32_t> new_tokens;
    for (size_t index = history.length; index < tokens.size(); ++index)
      new_tokens.push_back(tokens[index].cast<int32_t>());
    history.length = tokens.size();
    const auto [max_guesses, min_chance, can_branch] = limits;
    const auto [temperature, key, position] = sampling;
    const guessing::Query query = {span_of(hidden_state), forced,     span_of(allowed),
                                   max_guesses,           min_chance, can_branch,
                                   temperature,           key,        position};
    py::list guesses;
    ask(catlass_guesser_guess, handle_, history.handle, new_tokens, query, [&](const guessing::Guess& guess) {
      guesses.append(py::make_tuple(guess.token, guess.parent, guess.confidence));
    });
    return guesses;
  }

  py::tuple examples(const std::vector<int32_t>& prompt, const std::vector<int32_t>& answer,
                     const Floats& hidden_states) const {
    const py::ssize_t places = std::max<py::ssize_t>(std::ssize(answer) - 1, 0);
    py::array_t<int32_t> tokens(std::vector<py::ssize_t>{places, guessing::kMostCandidates});
    Floats features(std::vector<py::ssize_t>{places, guessing::kMostCandidates, guessing::kFeatures});
    const guessing::Examples examples = {{tokens.mutable_data(), static_cast<size_t>(tokens.size())},
                                         {features.mutable_data(), static_cast<size_t>(features.size())}};
    ask(catlass_guesser_examples, handle_, prompt, answer, span_of(hidden_states), examples);
    return py::make_tuple(tokens, features);
  }

 private:
  static DType type_of(const py::array& array) {
    if (array.dtype().equal(py::dtype::of<float>())) return DType::kFloat32;
    if (array.dtype().equal(py::dtype::of<uint8_t>())) return DType::kUint8;
    if (array.dtype().equal(py::dtype::of<int32_t>())) return DType::kInt32;
    if (array.dtype().equal(py::dtype::of<int64_t>())) return DType::kInt64;
    throw py::value_error("a tensor is " + py::str(array.dtype()).cast<std::string>() +
                          ", but must be float32, uint8, int32 or int64");
  }

  CatlassGuesser handle_;
};

inline void bind_guessing(py::module_& module) {
  py::class_<History>(module, "History").def(py::init());
  py::class_<Guesser>(module, "Guesser")
      .def(py::init<const std::map<std::string, py::array>&, int64_t, int64_t, const CatlassOptions&>())
      .def("guess", &Guesser::guess)
      .def("examples", &Guesser::examples);
}

}  // namespace catlass::python
