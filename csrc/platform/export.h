// Marks a function that other programs may call. All else is hidden.
#pragma once

#if !defined(_WIN32)
#define CATLASS_EXPORT extern "C" __attribute__((visibility("default")))
#elif defined(catlass_ep_EXPORTS)
#define CATLASS_EXPORT extern "C" __declspec(dllexport)
#else
#define CATLASS_EXPORT extern "C"
#endif
