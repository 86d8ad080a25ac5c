#include "registry/tuning.h"

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <fstream>
#include <vector>

#include "core/error.h"
#include "cpu/isa.h"
#include "platform/system.h"

namespace catlass {
namespace {

constexpr int kVersion = 1;
constexpr uintmax_t kMaxBytes = 16 << 20;

struct Line {
  int number;
  std::string key, rest;
};

std::string trimmed(const std::string& text) {
  const size_t first = text.find_first_not_of(" \t\r");
  return first == std::string::npos ? "" : text.substr(first, text.find_last_not_of(" \t\r") + 1 - first);
}

// Without its byte order mark. Of UTF-16 only ASCII survives, which is all that lines but comments may hold.
std::string decoded(const std::string& bytes) {
  const bool big_endian = bytes.starts_with("\xfe\xff");
  if (!big_endian && !bytes.starts_with("\xff\xfe"))
    return bytes.substr(bytes.starts_with("\xef\xbb\xbf") ? 3 : 0);
  std::string text;
  for (size_t i = 2; i + 1 < bytes.size(); i += 2)
    text += bytes[i + !big_endian] ? '\x7f' : bytes[i + big_endian];
  return text;
}

// Streams would ask a locale, and with libc++ on Windows they then fail.
std::string take_word(std::string& text) {
  const std::string word = text.substr(0, text.find_first_of(" \t"));
  text = trimmed(text.substr(word.size()));
  return word;
}

// Leaves out blank lines and comments.
std::vector<Line> read_lines(const std::string& path) {
  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(os::path_of(path), error);
  if (error) fail("cannot read the tuning file ", path, ": ", error.message());
  if (size > kMaxBytes) fail("the tuning file ", path, " has ", size, " bytes, and the limit is ", kMaxBytes);
  std::ifstream file(os::path_of(path), std::ios::binary);
  if (!file) fail("cannot read the tuning file ", path);
  std::istringstream content(decoded(std::string(std::istreambuf_iterator<char>(file), {})));
  std::vector<Line> lines;
  int number = 0;
  for (std::string text; std::getline(content, text);) {
    ++number;
    text = trimmed(text);
    if (text.empty() || text[0] == '#') continue;
    if (std::any_of(text.begin(), text.end(),
                    [](unsigned char c) { return c > 126 || (c < 32 && c != '\t'); })) {
      fail("the tuning file ", path, " has a byte that is not printable ASCII in line ", number,
           "; only comments may; run catlass-ep tune again");
    }
    const std::string key = take_word(text);
    lines.push_back({number, key, text});
  }
  return lines;
}

}  // namespace

Tuning read_tuning(const std::string& path, const std::string& isa) {
  const std::vector<Line> lines = read_lines(path);
  const auto refuse = [&](const auto&... why) {
    fail("the tuning file ", path, " ", why..., "; run catlass-ep tune again");
  };
  const auto expect = [&](size_t index, const char* key) -> const std::string& {
    if (index >= lines.size()) refuse("is cut short: it has no '", key, "' line");
    if (lines[index].key != key)
      refuse("is damaged: line ", lines[index].number, " should start with '", key, "'");
    return lines[index].rest;
  };
  if (expect(0, "catlass_ep_tuning") != std::to_string(kVersion)) {
    refuse("has version ", lines[0].rest, ", but this release reads version ", kVersion);
  }
  if (expect(1, "cpu") != os::cpu_name())
    refuse("is from another CPU, ", lines[1].rest, ", and this is ", os::cpu_name());
  // Releases without the avx512 or amx tiles wrote the next best on the same CPU, and their files must open.
  const std::string& written = expect(2, "isa");
  const bool predates_tiles =
      (written == "avx2" && isa == "avx512") || (written == "avx512vnni" && isa == "amx");
  if (written != isa && !predates_tiles) refuse("is for isa ", written, ", but this session uses ", isa);

  Tuning tuning;
  size_t index = 3;
  for (; index < lines.size() && lines[index].key == "use"; ++index) {
    std::string signature = lines[index].rest;
    const std::string kernel = take_word(signature), count = take_word(signature);
    int64_t rows = 0;
    const char* end = count.data() + count.size();
    if (std::from_chars(count.data(), end, rows).ptr != end || rows < 1 || signature.empty()) {
      refuse("is damaged: line ", lines[index].number, " should be 'use KERNEL ROWS SIGNATURE'");
    }
    tuning[signature][rows] = kernel;
  }
  expect(index, "end");
  if (index + 1 < lines.size()) refuse("is damaged: line ", lines[index + 1].number, " comes after 'end'");
  return tuning;
}

}  // namespace catlass
