// Runs one op after another for tests/emulated.py, which writes each request to stdin as 64-bit words and
// length-prefixed bytes. That lets a build for another CPU run under an emulator, without Python.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <string>
#include <vector>

#include "python/private_api.h"

namespace {

int64_t read_word() {
  int64_t word;
  if (std::fread(&word, sizeof word, 1, stdin) != 1) std::exit(0);
  return word;
}

void write_bytes(const void* data, int64_t size) {
  std::fwrite(&size, sizeof size, 1, stdout);
  std::fwrite(data, 1, size, stdout);
}

struct Exchange {
  const std::string& read_bytes() {
    std::string& bytes = kept.emplace_back(read_word(), '\0');
    if (std::fread(bytes.data(), 1, bytes.size(), stdin) != bytes.size()) std::exit(1);
    return bytes;
  }
  std::span<const int64_t> read_integers() {
    const std::string& bytes = read_bytes();
    return {reinterpret_cast<const int64_t*>(bytes.data()), bytes.size() / 8};
  }

  struct Output {
    int64_t element_bytes;
    std::vector<int64_t> sizes;
    std::string data;
  };

  std::deque<std::string> kept;
  std::vector<Output> outputs;
};

void serve() {
  Exchange exchange;
  const std::string& type = exchange.read_bytes();
  CatlassOptions options;
  for (int64_t left = read_word(); left > 0; --left) {
    const std::string& key = exchange.read_bytes();
    options[key] = exchange.read_bytes();
  }
  std::vector<CatlassTensor> inputs(read_word());
  for (CatlassTensor& input : inputs) {
    input.dtype = static_cast<int>(read_word());
    input.sizes = exchange.read_integers();
    const std::string& data = exchange.read_bytes();
    input.data = input.dtype ? data.data() : nullptr;
  }
  std::vector<CatlassAttribute> attributes(read_word());
  for (auto& [integers, real, text] : attributes) {
    const std::span given = exchange.read_integers();
    integers.assign(given.begin(), given.end());
    std::memcpy(&real, exchange.read_bytes().data(), sizeof real);
    text = exchange.read_bytes();
  }
  std::vector<int> types(read_word());
  for (int& dtype : types) {
    dtype = static_cast<int>(read_word());
    exchange.outputs.push_back({read_word(), {}, {}});
  }
  const auto allocate = [&](size_t index, std::span<const int64_t> sizes) -> void* {
    Exchange::Output& output = exchange.outputs[index];
    output.sizes.assign(sizes.begin(), sizes.end());
    int64_t bytes = output.element_bytes;
    for (const int64_t size : sizes) bytes *= size;
    output.data.resize(bytes);
    return output.data.data();
  };
  const auto reply = [](std::string_view error) { write_bytes(error.data(), error.size()); };
  if (!catlass_run_op(reply, options, {type, inputs, attributes, types, allocate})) exchange.outputs.clear();
  for (const Exchange::Output& output : exchange.outputs) {
    write_bytes(output.sizes.data(), output.sizes.size() * 8);
    write_bytes(output.data.data(), output.data.size());
  }
  std::fflush(stdout);
}

}  // namespace

int main() {
  while (true) serve();
}
