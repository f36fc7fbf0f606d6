// Interleaves coordinates into the keys of space-filling curves.
#pragma once

#include "common/lanes.h"

namespace geomops {

// Two zeros between each two of the low ten bits.
template <class I>
GEOMOPS_INLINE I spread_bits(I x) {
  x = (x | x << 16) & 0x030000FF;
  x = (x | x << 8) & 0x0300F00F;
  x = (x | x << 4) & 0x030C30C3;
  return (x | x << 2) & 0x09249249;
}

}  // namespace geomops
