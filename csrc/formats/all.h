// The list of weight formats. custom_ops/_formats/catalog.py has its twin, and a test holds the two together.
#pragma once

#include "formats/fp8.h"
#include "formats/integers.h"
#include "formats/mxfp4.h"
#include "formats/rotated_panels.h"

namespace catlass {

template <class... Formats>
struct FormatList {
  static constexpr WeightFormat kFormats[] = {Formats::kFormat...};

  // Calls use(decoding) with the Decoding of kFormats[index]. A tile reads either the rotated formats or the
  // others, and `use` is compiled only for those.
  template <bool IsRotated, class Use>
  CATLASS_INLINE static void with_decoding(int index, Use use) {
    int position = 0;
    const auto try_one = [&]<class Format>() {
      if constexpr (Format::kFormat.is_rotated == IsRotated) {
        if (position == index) use(typename Format::Decoding());
      }
      ++position;
    };
    (try_one.template operator()<Formats>(), ...);
  }
};

using AllFormats = FormatList<Int2, Int4, Int8, Fp8, Mxfp8, Mxfp4, Rotated<2>, Rotated<3>, Rotated<4>,
                              Rotated<5>, Rotated<6>, Rotated<8>>;

}  // namespace catlass
