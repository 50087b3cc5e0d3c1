// Plays XLA's part in one custom call on a GPU: it builds the call frame, and answers the handler.

#include <stdio.h>

#include "xla/ffi/api/c_api.h"

struct XLA_FFI_ExecutionContext {
  void* stream;
  int32_t ordinal;
};

static char message[2048];

static XLA_FFI_Error* create_error(XLA_FFI_Error_Create_Args* args) {
  snprintf(message, sizeof message, "%s", args->message);
  return (XLA_FFI_Error*)message;
}

static XLA_FFI_Error* get_stream(XLA_FFI_Stream_Get_Args* args) {
  args->stream = args->ctx->stream;
  return NULL;
}

static XLA_FFI_Error* get_ordinal(XLA_FFI_DeviceOrdinal_Get_Args* args) {
  args->device_ordinal = args->ctx->ordinal;
  return NULL;
}

// Each buffer is four words: its dtype, its address, its rank, and the address of its sizes.
const char* call(XLA_FFI_Handler* handler, void* stream, int ordinal, const char* text, long length,
                 long numbers, const int64_t* words, long operands, long results) {
  XLA_FFI_Buffer buffers[operands + results];
  void* pointers[operands + results];
  for (long at = 0; at < operands + results; at++, words += 4) {
    buffers[at] = (XLA_FFI_Buffer){XLA_FFI_Buffer_STRUCT_SIZE, NULL, words[0], (void*)words[1],
                                   words[2], (int64_t*)words[3]};
    pointers[at] = buffers + at;
  }
  XLA_FFI_ByteSpan span = {text, length};
  XLA_FFI_Scalar count = {XLA_FFI_DataType_S64, &numbers};
  XLA_FFI_AttrType types[] = {XLA_FFI_AttrType_STRING, XLA_FFI_AttrType_SCALAR};
  void* attributes[] = {&span, &count};
  XLA_FFI_ExecutionContext context = {stream, ordinal};
  XLA_FFI_Api api = {.XLA_FFI_Error_Create = create_error, .XLA_FFI_Stream_Get = get_stream,
                     .XLA_FFI_DeviceOrdinal_Get = get_ordinal};
  XLA_FFI_CallFrame frame = {
      .struct_size = XLA_FFI_CallFrame_STRUCT_SIZE, .api = &api, .ctx = &context,
      .stage = XLA_FFI_ExecutionStage_EXECUTE,
      .args = {.size = operands, .args = pointers},
      .rets = {.size = results, .rets = pointers + operands},
      .attrs = {.size = 2, .types = types, .attrs = attributes}};
  return (const char*)handler(&frame);
}
