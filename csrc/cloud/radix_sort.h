#pragma once
#include "cloud/curve.h"
namespace geomops::cloud {
template <class T>
void sort_keys(Build<T>& a, Build<T>& b) {
  for (Build<T>* build : {&a, &b})
    for (int64_t item = 0; item < build->clouds.items; ++item) {
      const Frame<T> frame = frame_of(build->clouds, item, build->format.levels);
      Key* keys = build->keys + item * build->clouds.rows;
      for (int first = 0; first < build->clouds.rows; first += kWidth) write_keys(build->clouds, item, frame, build->format, first, keys + first);
      std::sort(keys, keys + build->clouds.rows);
    }
}
}
