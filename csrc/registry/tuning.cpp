#include "registry/tuning.h"

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <fstream>
#include <vector>

#include "core/error.h"
#include "cpu/isa.h"
#include "ops/precision.h"
#include "platform/system.h"

namespace catlass {
namespace {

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

// The file is ASCII, so it writes any other byte of a node's name as in a URL. Empty if an escape is broken.
std::string unescaped(const std::string& text) {
  std::string name;
  for (size_t index = 0; index < text.size(); ++index) {
    uint8_t byte = static_cast<uint8_t>(text[index]);
    if (byte == '%') {
      const char* digits = text.data() + index + 1;
      index += 2;
      if (index >= text.size() || std::from_chars(digits, digits + 2, byte, 16).ptr != digits + 2) return "";
    }
    name += static_cast<char>(byte);
  }
  return name;
}

class Reader {
 public:
  explicit Reader(const std::string& path) : path_(path), lines_(read_lines(path)) {}

  TuningFile read(const std::string& isa) {
    const std::string& version = take("catlass_ep_tuning");
    if (version != "1" && version != "2")
      refuse("has version ", version, ", but this release reads versions 1 and 2");
    const std::string& written_cpu = take("cpu");
    const std::string& written_isa = take("isa");
    for (; next_ < lines_.size(); ++next_) {
      const Line& line = lines_[next_];
      if (line.key == "use") {
        add_kernel(line);
      } else if (line.key == "weights" && version != "1") {
        add_precision(line);
      } else {
        break;
      }
    }
    take("end");
    if (next_ < lines_.size()) refuse("is damaged: line ", lines_[next_].number, " comes after 'end'");
    // A precision costs about the same accuracy on any CPU, so a file of precisions alone may travel.
    if (!file_.kernels.empty()) check_machine(written_cpu, written_isa, isa);
    return file_;
  }

 private:
  template <class... Words>
  [[noreturn]] void refuse(const Words&... why) const {
    fail("the tuning file ", path_, " ", why..., "; run catlass-ep tune again");
  }

  // The rest of the next line, which must start with `key`.
  const std::string& take(const char* key) {
    if (next_ >= lines_.size()) refuse("is cut short: it has no '", key, "' line");
    const Line& line = lines_[next_++];
    if (line.key != key) refuse("is damaged: line ", line.number, " should start with '", key, "'");
    return line.rest;
  }

  void check_machine(const std::string& written_cpu, const std::string& written_isa,
                     const std::string& isa) const {
    if (written_cpu != os::cpu_name())
      refuse("is from another CPU, ", written_cpu, ", and this is ", os::cpu_name());
    // Releases without the avx512 or amx tiles wrote the next best on the same CPU. Their files must open.
    const bool predates_tiles =
        (written_isa == "avx2" && isa == "avx512") || (written_isa == "avx512vnni" && isa == "amx");
    if (written_isa != isa && !predates_tiles)
      refuse("is for isa ", written_isa, ", but this session uses ", isa);
  }

  void add_kernel(const Line& line) {
    std::string signature = line.rest;
    const std::string kernel = take_word(signature);
    const std::string count = take_word(signature);
    int64_t rows = 0;
    const char* end = count.data() + count.size();
    if (std::from_chars(count.data(), end, rows).ptr != end || rows < 1 || signature.empty())
      refuse("is damaged: line ", line.number, " should be 'use KERNEL ROWS SIGNATURE'");
    file_.kernels[signature][rows] = kernel;
  }

  void add_precision(const Line& line) {
    std::string rest = line.rest;
    const std::string precision = take_word(rest);
    const std::string node = unescaped(rest);
    if (node.empty() || std::count(std::begin(kPrecisionNames), std::end(kPrecisionNames), precision) == 0) {
      refuse("is damaged: line ", line.number, " should be 'weights PRECISION NODE', with one of ",
             join(kPrecisionNames));
    }
    if (file_.weights.emplace(node, precision).first->second != precision)
      refuse("gives the node '", rest, "' a second precision in line ", line.number);
  }

  const std::string path_;
  const std::vector<Line> lines_;
  size_t next_ = 0;
  TuningFile file_;
};

}  // namespace

TuningFile read_tuning(const std::string& path, const std::string& isa) { return Reader(path).read(isa); }

}  // namespace catlass
