// Runs a model on the plugin with no Python, under two options:
//   load_plugin LIBONNXRUNTIME LIBCATLASS_EP MODEL KEY VALUE KEY VALUE
// The model takes x [1, 32] and gives node.y, of which the first four numbers are printed.
#include <dlfcn.h>
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char* const kProvider = "CatlassExecutionProvider";
static const OrtApi* api;

static void check(OrtStatus* status) {
  if (!status) return;
  fprintf(stderr, "%s\n", api->GetErrorMessage(status));
  exit(1);
}

int main(int count, char** arguments) {
  void* runtime = count == 8 ? dlopen(arguments[1], RTLD_NOW) : NULL;
  if (!runtime) return 2;
  const OrtApiBase* (*get_api_base)(void) = dlsym(runtime, "OrtGetApiBase");
  api = get_api_base()->GetApi(ORT_API_VERSION);

  OrtEnv* env;
  OrtSessionOptions* options;
  const OrtEpDevice* const* devices;
  size_t device_count;
  check(api->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "load_plugin", &env));
  check(api->RegisterExecutionProviderLibrary(env, kProvider, arguments[2]));
  check(api->CreateSessionOptions(&options));
  check(api->AddSessionConfigEntry(options, "session.disable_cpu_ep_fallback", "1"));
  check(api->GetEpDevices(env, &devices, &device_count));
  const char *keys[] = {arguments[4], arguments[6]}, *values[] = {arguments[5], arguments[7]};
  for (size_t i = 0; i < device_count; ++i) {
    if (strcmp(api->EpDevice_EpName(devices[i]), kProvider) != 0) continue;
    check(api->SessionOptionsAppendExecutionProvider_V2(options, env, devices + i, 1, keys, values, 2));
  }

  float x[32], *y;
  for (int i = 0; i < 32; ++i) x[i] = (float)i;
  const int64_t shape[] = {1, 32};
  const char *input_name = "x", *output_name = "node.y";
  OrtSession* session;
  OrtMemoryInfo* memory;
  OrtValue *input, *output = NULL;
  check(api->CreateSession(env, arguments[3], options, &session));
  check(api->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &memory));
  check(api->CreateTensorWithDataAsOrtValue(memory, x, sizeof x, shape, 2,
                                            ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &input));
  check(api->Run(session, NULL, &input_name, (const OrtValue* const*)&input, 1, &output_name, 1, &output));
  check(api->GetTensorMutableData(output, (void**)&y));
  for (int i = 0; i < 4; ++i) printf("%.9g\n", y[i]);

  api->ReleaseValue(output);
  api->ReleaseValue(input);
  api->ReleaseMemoryInfo(memory);
  api->ReleaseSession(session);
  api->ReleaseSessionOptions(options);
  api->ReleaseEnv(env);
  return 0;
}
