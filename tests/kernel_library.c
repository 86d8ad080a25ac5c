// Kernels for GatedActivation that go wrong in each way, and one for RmsNorm that counts its calls.
#include <catlass_kernel.h>
#include <stdlib.h>
#include <string.h>

__attribute__((visibility("default"))) int prepared, released, threads_seen;

static const char* count(const CatlassNode* node, void** state, uint64_t* dropped) {
  (void)node, (void)dropped;
  *state = &prepared;
  return ++prepared, NULL;
}
static void uncount(void* state) { released += state == &prepared; }

static void note_thread(void* context, int64_t item, int32_t thread) {
  ((float*)context)[item] = 7;
  __atomic_fetch_or(&threads_seen, 1 << thread, __ATOMIC_RELAXED);
}

static const char* sevens(const void* state, const CatlassRun* run) {
  (void)state;
  void* y = run->output(run, 0, run->inputs[0].sizes, run->inputs[0].rank);
  if (y) run->parallel_for(run, run->inputs[0].count, note_thread, y);
  return NULL;
}

static const char* only_the_last(const CatlassNode* node) {
  return strcmp(node->name, "model.norm") ? "it is not the last" : NULL;
}
static const char* wrong_attribute(const CatlassNode* node) {
  return node->integer(node, "activation"), NULL;
}
static const char* unprepared(const CatlassNode* node, void** state, uint64_t* dropped) {
  return (void)node, (void)state, (void)dropped, "no table";
}
static const char* failing(const void* state, const CatlassRun* run) {
  return (void)state, (void)run, "it broke";
}
static const char* idle(const void* state, const CatlassRun* run) { return (void)state, (void)run, NULL; }
static const char* twice(const void* state, const CatlassRun* run) {
  return sevens(state, run), sevens(state, run);
}

#ifdef ANOTHER_VERSION
#undef CATLASS_KERNEL_VERSION
#define CATLASS_KERNEL_VERSION 99
#endif
#ifndef FIRST
#define FIRST "RmsNorm", "sevens"
#endif

CATLASS_KERNELS({FIRST, only_the_last, count, sevens, uncount},
                {"GatedActivation", "sevens", NULL, NULL, sevens, NULL},
                {"GatedActivation", "picky", only_the_last, NULL, sevens, NULL},
                {"GatedActivation", "confused", wrong_attribute, NULL, sevens, NULL},
                {"GatedActivation", "unprepared", NULL, unprepared, sevens, NULL},
                {"GatedActivation", "failing", NULL, NULL, failing, NULL},
                {"GatedActivation", "idle", NULL, NULL, idle, NULL},
                {"GatedActivation", "twice", NULL, NULL, twice, NULL})
