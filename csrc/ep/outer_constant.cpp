#include "ep/outer_constant.h"

#include <filesystem>
#include <fstream>

#include "core/buffer.h"

namespace catlass::ep {
namespace {

namespace fs = std::filesystem;

fs::path model_path(const GraphValue& constant) {
  const OrtApi& api = *constant.api;
  const OrtGraph* graph = nullptr;
  const ORTCHAR_T* path = nullptr;
  check(api, api.Node_GetGraph(constant.users().at(0).handle, &graph));
  check(api, api.Graph_GetModelPath(graph, &path));
  return fs::current_path() / path;
}

bool lies_in(const fs::path& file, const fs::path& folder) {
  return std::ranges::mismatch(folder, file).in1 == folder.end();
}

// As in onnxruntime, a link must end in the model's folder, or beside the real model file.
fs::path data_path(const fs::path& model, const fs::path& location) {
  const fs::path file = fs::canonical(model.parent_path() / location);
  if (!lies_in(file, fs::canonical(model.parent_path())) &&
      !lies_in(file, fs::weakly_canonical(model).parent_path()))
    throw std::runtime_error("a constant's data file lies outside the model's folder");
  return file;
}

}  // namespace

std::optional<StaticInput> read_outer_constant(const GraphValue& constant) {
  const OrtApi& api = *constant.api;
  const auto info = create(api, api.ReleaseExternalInitializerInfo, api.ValueInfo_GetExternalInitializerInfo,
                           constant.handle);
  if (!info) return {};
  const fs::path path = data_path(model_path(constant), api.ExternalInitializerInfo_GetFilePath(info.get()));
  const int64_t offset = api.ExternalInitializerInfo_GetFileOffset(info.get());

  StaticInput input = constant.declared();
  if (!input.has_shape || std::ranges::any_of(input.shape, [](int64_t size) { return size < 0; }))
    throw std::runtime_error("a constant of an outer graph has no known shape");
  const int64_t bytes = ceil_div(checked_product(input.shape.count(), bits_of(input.dtype)), 8);
  if (offset < 0 || bytes > static_cast<int64_t>(fs::file_size(path)) - offset)
    throw std::runtime_error("a constant's data file is cut short");
  const auto storage = std::make_shared<Buffer<char>>(bytes);
  if (!std::ifstream(path, std::ios::binary).seekg(offset).read(storage->data(), bytes))
    throw std::runtime_error("a constant's data file cannot be read");
  input.constant = true;
  input.data = storage->data();
  input.storage = storage;
  return input;
}

}  // namespace catlass::ep
