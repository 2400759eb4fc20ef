// MLA's cache write as a preamble. Its key is the rotary key, and its value the latent: one head each, which go to
// the two parts of one row of the cache. mla.py names the arguments.
#pragma once

#include "preamble.h"

namespace opreg {

template <class Element, class Stored, class Angle, int kKeySize, int kLatentSize, int kRotaryDim, bool kNeox,
          bool kNorm>
using LatentTraits = PreambleTraits<Element, Format<Stored>, Angle, kKeySize, kLatentSize, kRotaryDim, kNeox, true,
                                    kNorm, Sections<1, 0, 0, false>>;

template <class T>
Preamble<T> latent_preamble(const Arguments& arguments) {
  using Element = typename T::Element;
  using Stored = typename T::Stored;
  const Tensor cache = arguments.cache;
  const auto part = [&](Tensor rows, int64_t first_element) {
    Part<T> part{};
    part.from = Heads<Element>::of_tokens(rows, 1, rows.size(1));
    Stored* first = cache.data<Stored>() + first_element * cache.stride(2);
    part.cache = {first, cache.size(0), cache.size(1), 1, cache.stride(0), cache.stride(1), 0, cache.stride(2)};
    part.scale = Scale::of(arguments.scale);
    return part;
  };

  Preamble<T> p{};
  p.parts[kKey] = part(arguments.key_pe, arguments.latent.size(1));
  p.parts[kValue] = part(arguments.latent, 0);
  p.parts[kValue].norm = Weights<Element>::of(arguments.norm);
  p.eps = arguments.eps;
  p.set_slots(arguments.slot_mapping, arguments.mark);
  if constexpr (T::kRotaryDim > 0) p.set_rotation(arguments.positions, arguments.query_pe, arguments.cos_sin_cache);
  return p;
}

}  // namespace opreg
