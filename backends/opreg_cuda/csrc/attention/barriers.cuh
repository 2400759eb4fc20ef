// The named barriers of the attention kernels, in one list so that kernels that are composed never share one.
#pragma once

namespace opreg {

enum NamedBarrier : int {
  kDecodeWarps = 1,     // all the warps that decode
  kFirstConsumersTurn,  // a prefill's first consumer warpgroup may issue its wgmmas
  kSecondConsumersTurn,
};

}  // namespace opreg
