// An allocation from one of libtorch's CUDA allocators, which several storages share.
#pragma once

#include <c10/core/Allocator.h>

// A pointer to `data` that keeps alive the allocation which `other` is a share in.
c10::DataPtr another_share(const c10::DataPtr &other, void *data);
