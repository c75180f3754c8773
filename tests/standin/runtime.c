/* The part of the CUDA runtime that torch calls. Host memory is the device's, streams and events
   do nothing, and no kernel can be launched. Arguments that an answer does not need are left out. */

#include <driver_types.h>
#include <stdlib.h>
#include <string.h>

#define SUCCEEDS(name) int name() { return cudaSuccess; }
#define ANSWERS(name, value) int name(int *answer) { *answer = value; return cudaSuccess; }
#define MAKES_HANDLE(name) int name(void **handle) { *handle = malloc(1); return cudaSuccess; }

static __thread int current_device, last_error;

static int setting(const char *name, int otherwise) {
  const char *value = getenv(name);
  return value ? atoi(value) : otherwise;
}

/* Devices */

ANSWERS(cudaGetDeviceCount, setting("STANDIN_GPUS", 1))
ANSWERS(cudaGetDevice, current_device)
ANSWERS(cudaDriverGetVersion, 13000)
ANSWERS(cudaDeviceGetAttribute, 0)
ANSWERS(cudaDeviceCanAccessPeer, 0)

int cudaSetDevice(int device) {
  current_device = device;
  return cudaSuccess;
}

int cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
  *free_bytes = *total_bytes = (size_t)setting("STANDIN_MIB", 16384) << 20;
  return cudaSuccess;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *properties) {
  size_t free_bytes;
  memset(properties, 0, sizeof *properties);
  strcpy(properties->name, "stand-in");
  properties->multiProcessorCount = 108;
  properties->major = setting("STANDIN_SM", 80) / 10;
  properties->minor = setting("STANDIN_SM", 80) % 10;
  return cudaMemGetInfo(&free_bytes, &properties->totalGlobalMem);
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
  *is_active = 1;
  return cudaSuccess;
}

/* Streams and events */

MAKES_HANDLE(cudaStreamCreateWithPriority)
MAKES_HANDLE(cudaEventCreate)
MAKES_HANDLE(cudaEventCreateWithFlags)
SUCCEEDS(cudaDeviceSynchronize)
SUCCEEDS(cudaStreamQuery)
SUCCEEDS(cudaStreamSynchronize)
SUCCEEDS(cudaStreamWaitEvent)
SUCCEEDS(cudaEventDestroy)
SUCCEEDS(cudaEventQuery)
SUCCEEDS(cudaEventRecord)
SUCCEEDS(cudaEventRecordWithFlags)
SUCCEEDS(cudaEventSynchronize)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)

int cudaEventElapsedTime(float *milliseconds) {
  *milliseconds = 1;
  return cudaSuccess;
}

int cudaStreamIsCapturing(void *stream, int *status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

int cudaStreamGetCaptureInfo(void *stream, int *status) {
  return cudaStreamIsCapturing(stream, status);
}

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

/* Kernels: one that kernels.py has not replaced fails, and does not pass for having run. */

SUCCEEDS(cudaPeekAtLastError)

int cudaLaunchKernel() { return last_error = cudaErrorNoKernelImageForDevice; }
int __cudaLaunchKernel() { return cudaLaunchKernel(); }

int cudaGetLastError() {
  int error = last_error;
  last_error = cudaSuccess;
  return error;
}

/* Memory */

int cudaMalloc(void **pointer, size_t size) {
  return posix_memalign(pointer, 512, size) ? cudaErrorMemoryAllocation : cudaSuccess;
}

int cudaFree(void *pointer) {
  free(pointer);
  return cudaSuccess;
}

int cudaMemcpyAsync(void *to, void *from, size_t size) {
  memmove(to, from, size);
  return cudaSuccess;
}

int cudaMemsetAsync(void *pointer, int value, size_t size) {
  memset(pointer, value, size);
  return cudaSuccess;
}

/* Pinned memory is never freed, so that its ranges stay true. torch reuses its blocks. */

#define MOST_PINNED 65536
static struct { char *start; size_t size; } pinned[MOST_PINNED];
static int pinned_count;

SUCCEEDS(cudaFreeHost)

int cudaHostAlloc(void **pointer, size_t size) {
  if (pinned_count >= MOST_PINNED || cudaMalloc(pointer, size)) return cudaErrorMemoryAllocation;
  int slot = __sync_fetch_and_add(&pinned_count, 1);
  pinned[slot].start = *pointer;
  pinned[slot].size = size;
  return cudaSuccess;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, char *pointer) {
  memset(attributes, 0, sizeof *attributes);
  for (int slot = 0; slot < pinned_count; slot++)
    if ((size_t)(pointer - pinned[slot].start) < pinned[slot].size)
      attributes->type = cudaMemoryTypeHost;
  return cudaSuccess;
}
