/* Hands a vendor call to the stand-in's Python side. */
#ifndef STANDIN_BRIDGE_H
#define STANDIN_BRIDGE_H

#include <stdint.h>

#define ADDRESS(pointer) ((uint64_t)(uintptr_t)(pointer))

/* __func__ is the name after the vendor's header has renamed it, which is the exported one. */
#define FORWARD(...) \
    standin_forward(__func__, (uint64_t[]){__VA_ARGS__}, sizeof((uint64_t[]){__VA_ARGS__}) / sizeof(uint64_t))

/* Hidden, so that one vendor's library never binds to the other's copy. */
__attribute__((visibility("hidden"))) int standin_forward(const char *name, const uint64_t *arguments, int count);

#endif
