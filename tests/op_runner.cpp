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
  static const int64_t* words(const std::string& bytes) {
    return reinterpret_cast<const int64_t*>(bytes.data());
  }

  struct Output {
    int64_t element_bytes;
    std::vector<int64_t> sizes;
    std::string data;
  };

  std::deque<std::string> kept;
  std::vector<Output> outputs;
};

void* allocate(void* state, size_t index, const int64_t* sizes, int rank) {
  Exchange::Output& output = static_cast<Exchange*>(state)->outputs[index];
  output.sizes.assign(sizes, sizes + rank);
  int64_t bytes = output.element_bytes;
  for (const int64_t size : output.sizes) bytes *= size;
  output.data.resize(bytes);
  return output.data.data();
}

void serve() {
  Exchange exchange;
  const char* type = exchange.read_bytes().c_str();
  std::vector<const char*> keys(read_word()), values;
  for (const char*& key : keys) {
    key = exchange.read_bytes().c_str();
    values.push_back(exchange.read_bytes().c_str());
  }
  std::vector<CatlassTensor> inputs(read_word());
  for (CatlassTensor& input : inputs) {
    const int dtype = static_cast<int>(read_word());
    const std::string &sizes = exchange.read_bytes(), &data = exchange.read_bytes();
    input = {dtype, static_cast<int>(sizes.size() / 8), Exchange::words(sizes), dtype ? data.data() : nullptr,
             data.size()};
  }
  std::vector<CatlassAttribute> attributes(read_word());
  for (CatlassAttribute& attribute : attributes) {
    const std::string &integers = exchange.read_bytes(), &real = exchange.read_bytes();
    attribute = {Exchange::words(integers), integers.size() / 8, 0, exchange.read_bytes().c_str()};
    std::memcpy(&attribute.real, real.data(), sizeof(float));
  }
  std::vector<int> types(read_word());
  for (int& dtype : types) {
    dtype = static_cast<int>(read_word());
    exchange.outputs.push_back({read_word(), {}, {}});
  }
  const CatlassOpCall call = {
      type,         inputs.data(), inputs.size(), attributes.data(), attributes.size(),
      types.data(), types.size(),  allocate,      &exchange};
  const auto reply = [](void*, const char* error, size_t size) { write_bytes(error, size); };
  if (catlass_run_op(keys.data(), values.data(), keys.size(), &call, {reply, nullptr}) != 0)
    exchange.outputs.clear();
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
