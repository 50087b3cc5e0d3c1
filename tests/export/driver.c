// Makes the calls that a file describes, on each of several threads, and writes down the outcomes.
// c_program.py writes that file, and calls.h, which hands each call to its function.
//
//   driver REQUESTS OUTCOMES THREADS
//
// It fails if two threads' outcomes differ. With ON_CUDA, the arrays are on a GPU.

#define _GNU_SOURCE 1
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "calls.h"

enum { MOST_AXES = 8, MOST_ARRAYS = 16, MESSAGE = 512 };

typedef struct {
  int64_t is_null, buffer, byte_offset, device_type, device_id, code, bits, lanes, ndim;
  int64_t has_shape, has_strides, shape[MOST_AXES], strides[MOST_AXES];
} Described;

typedef struct {
  int64_t function, only_shapes, seed, threads, array_count, buffer_count;
  Number numbers[MOST_ARRAYS];
  Described arrays[MOST_ARRAYS];
  int64_t bytes[MOST_ARRAYS];  // of each buffer. Their contents follow, each padded to 8.
} Request;

#ifdef ON_CUDA
static void* cuda;
#define DRIVER(name, ...) \
  if (((int (*)())dlsym(cuda, #name))(__VA_ARGS__)) fputs(#name " failed\n", stderr), exit(2)

static void* open_stream(void) {
  void *context, *stream;
  DRIVER(cuInit, 0);
  DRIVER(cuDevicePrimaryCtxRetain, &context, 0);
  DRIVER(cuCtxPushCurrent_v2, context);
  DRIVER(cuStreamCreate, &stream, 1);  // It does not wait for the default stream, nor that for it.
  return stream;
}

static void* place(const char* data, size_t bytes, void* stream) {
  void* memory;
  DRIVER(cuMemAlloc_v2, &memory, bytes + !bytes);
  if (bytes) DRIVER(cuMemcpyHtoDAsync_v2, memory, data, bytes, stream);
  return memory;
}

static void take_back(char* data, void* memory, size_t bytes, void* stream) {
  if (bytes) DRIVER(cuMemcpyDtoHAsync_v2, data, memory, bytes, stream);
  DRIVER(cuStreamSynchronize, stream);
  DRIVER(cuMemFree_v2, memory);
}
#else
static void* open_stream(void) { return NULL; }

static void* place(const char* data, size_t bytes, void* stream) {
  return memcpy(malloc(bytes + !bytes), data, bytes);
}

static void take_back(char* data, void* memory, size_t bytes, void* stream) {
  memcpy(data, memory, bytes);
  free(memory);
}
#endif

static char* requests;
static size_t request_bytes;

// An outcome is the request as the call has left it, with the status and the message after it.
static char* serve(Request* request, FILE* outcomes, void* stream) {
  char *contents[MOST_ARRAYS + 1] = {(char*)(request + 1)}, *buffers[MOST_ARRAYS];
  for (int at = 0; at < request->buffer_count; at++) {
    contents[at + 1] = contents[at] + (request->bytes[at] + 7) / 8 * 8;
    buffers[at] = place(contents[at], request->bytes[at], stream);
  }
  DLTensor tensors[MOST_ARRAYS], *given[MOST_ARRAYS];
  for (int at = 0; at < request->array_count; at++) {
    Described* its = request->arrays + at;
    tensors[at] = (DLTensor){
        its->buffer < 0 ? NULL : buffers[its->buffer], {its->device_type, its->device_id},
        its->ndim, {its->code, its->bits, its->lanes}, its->has_shape ? its->shape : NULL,
        its->has_strides ? its->strides : NULL, its->byte_offset};
    given[at] = its->is_null ? NULL : tensors + at;
  }
  if (request->threads) SET_NUM_THREADS(request->threads);
  int64_t status = call_function(request->function, request->only_shapes, given, request->numbers,
                                 request->seed, stream);
  char message[MESSAGE] = "";
  if (status) snprintf(message, MESSAGE, "%s", LAST_ERROR());
  for (int at = 0; at < request->array_count; at++) {
    Described* its = request->arrays + at;
    its->ndim = tensors[at].ndim, its->code = tensors[at].dtype.code;
    its->bits = tensors[at].dtype.bits, its->device_type = tensors[at].device.device_type;
  }
  for (int at = 0; at < request->buffer_count; at++) {
    take_back(contents[at], buffers[at], request->bytes[at], stream);
  }
  char* end = contents[request->buffer_count];
  fwrite(request, 1, end - (char*)request, outcomes);
  fwrite(&status, 8, 1, outcomes);
  fwrite(message, 1, MESSAGE, outcomes);
  return end;
}

typedef struct {
  pthread_t thread;
  char* text;
  size_t bytes;
} Caller;

static void* serve_all(void* argument) {
  Caller* caller = argument;
  FILE* outcomes = open_memstream(&caller->text, &caller->bytes);
  char* own = memcpy(malloc(request_bytes), requests, request_bytes);
  void* stream = open_stream();
  for (char* next = own; next < own + request_bytes;) next = serve((Request*)next, outcomes, stream);
  free(own);
  fclose(outcomes);
  return NULL;
}

int main(int count, char** arguments) {
#ifdef ON_CUDA
  cuda = dlopen("libcuda.so.1", RTLD_NOW);
#endif
  FILE* file = fopen(arguments[1], "rb");
  fseek(file, 0, SEEK_END);
  requests = malloc(request_bytes = ftell(file));
  rewind(file);
  if (fread(requests, 1, request_bytes, file) != request_bytes) return 2;
  fclose(file);

  int threads = atoi(arguments[3]), differ = 0;
  Caller callers[threads];
  for (int at = 0; at < threads; at++) pthread_create(&callers[at].thread, NULL, serve_all, callers + at);
  for (int at = 0; at < threads; at++) pthread_join(callers[at].thread, NULL);
  file = fopen(arguments[2], "wb");
  fwrite(callers[0].text, 1, callers[0].bytes, file);
  fclose(file);
  for (int at = threads - 1; at >= 0; at--) {
    differ |= memcmp(callers[at].text, callers[0].text, callers[0].bytes);
    free(callers[at].text);
  }
  if (differ) fputs("the threads' outcomes differ\n", stderr);
  return differ != 0;
}
