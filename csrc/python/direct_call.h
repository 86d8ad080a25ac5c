// Runs one op on the caller's arrays, with no graph and no session.
#pragma once

#include "python/private_api.h"
#include "registry/options.h"

namespace catlass {

void run_directly(const CatlassOpCall& request, const Options& options);

}  // namespace catlass
