/* The part of the CUDA runtime and of cuBLAS that torch calls. Host memory is the device's, streams
   and events do nothing, and no kernel runs. Arguments that an answer does not need are left out. */

#include <driver_types.h>
#include <stdlib.h>
#include <string.h>

#define SUCCEEDS(name) int name() { return cudaSuccess; }
#define ANSWERS(name, value) int name(int *answer) { *answer = value; return cudaSuccess; }
#define MAKES_HANDLE(name) int name(void **handle) { *handle = malloc(1); return cudaSuccess; }

static __thread int current_device, last_error, is_dry;

/* In a dry run, launches and copies succeed without writing to the device. */
void standin_set_dry(int value) { is_dry = value; }

static int setting(const char *name, int otherwise) {
  const char *value = getenv(name);
  return value ? atoi(value) : otherwise;
}

/* Devices */

ANSWERS(cudaGetDeviceCount, setting("STANDIN_GPUS", 1))
ANSWERS(cudaGetDevice, current_device)
ANSWERS(cudaDriverGetVersion, 13000)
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
  /* An A100's limits, from which kernels work out their launches. */
  properties->multiProcessorCount = 108;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = properties->maxThreadsDim[0] = properties->maxThreadsDim[1] = 1024;
  properties->maxThreadsDim[2] = 64;
  properties->maxGridSize[0] = 2147483647;
  properties->maxGridSize[1] = properties->maxGridSize[2] = 65535;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->maxBlocksPerMultiProcessor = 32;
  properties->regsPerBlock = properties->regsPerMultiprocessor = 65536;
  properties->sharedMemPerBlock = 49152;
  properties->sharedMemPerBlockOptin = properties->sharedMemPerMultiprocessor = 166912;
  properties->major = setting("STANDIN_SM", 80) / 10;
  properties->minor = setting("STANDIN_SM", 80) % 10;
  return cudaMemGetInfo(&free_bytes, &properties->totalGlobalMem);
}

int cudaDeviceGetAttribute(int *answer, enum cudaDeviceAttr attribute) {
  struct cudaDeviceProp device;
  cudaGetDeviceProperties(&device);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *answer = device.major; break;
    case cudaDevAttrComputeCapabilityMinor: *answer = device.minor; break;
    case cudaDevAttrMultiProcessorCount: *answer = device.multiProcessorCount; break;
    case cudaDevAttrMaxGridDimX: *answer = device.maxGridSize[0]; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *answer = device.sharedMemPerBlock; break;
    case cudaDevAttrMaxThreadsPerBlock: *answer = device.maxThreadsPerBlock; break;
    case cudaDevAttrMaxThreadsPerMultiProcessor: *answer = device.maxThreadsPerMultiProcessor; break;
    case cudaDevAttrWarpSize: *answer = device.warpSize; break;
    default: *answer = 0;
  }
  return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
  *is_active = 1;
  return cudaSuccess;
}

int cuCtxGetCurrent(void **context) {
  *context = &current_device;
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

/* Kernels: outside a dry run a launch fails, so that it does not pass for having run. */

SUCCEEDS(cudaPeekAtLastError)
SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(__cudaGetKernel)
ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
  memset(attributes, 0, sizeof *attributes);
  attributes->ptxVersion = attributes->binaryVersion = setting("STANDIN_SM", 80);
  attributes->maxThreadsPerBlock = 1024;
  return cudaSuccess;
}

int cudaLaunchKernel(void *kernel, dim3 grid, dim3 block) {
  size_t threads = (size_t)block.x * block.y * block.z;
  if (!is_dry) return last_error = cudaErrorNoKernelImageForDevice;
  if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535 || !threads || threads > 1024)
    return last_error = cudaErrorInvalidConfiguration;
  return cudaSuccess;
}

int __cudaLaunchKernel(void *kernel, dim3 grid, dim3 block) {
  return cudaLaunchKernel(kernel, grid, block);
}

int cudaLaunchKernelExC(cudaLaunchConfig_t *launch, void *kernel) {
  return cudaLaunchKernel(kernel, launch->gridDim, launch->blockDim);
}

/* torch compiles some kernels with NVRTC, which needs no GPU, and gives them to the driver. */
MAKES_HANDLE(cuModuleLoadData)
MAKES_HANDLE(cuModuleGetFunction)
int cuLaunchKernel() { return is_dry ? cudaSuccess : cudaErrorNoKernelImageForDevice; }

int cudaGetLastError() {
  int error = last_error;
  last_error = cudaSuccess;
  return error;
}

/* cuBLAS: torch checks the arguments of a product before it gets here. */

#define CUBLAS_NOT_SUPPORTED 15
#define MULTIPLIES(name) int name() { return is_dry ? 0 : CUBLAS_NOT_SUPPORTED; }
#define MULTIPLIES_ANY_TYPE(name) \
  MULTIPLIES(cublasS##name) MULTIPLIES(cublasD##name) MULTIPLIES(cublasC##name) MULTIPLIES(cublasZ##name)

MAKES_HANDLE(cublasCreate_v2)
MAKES_HANDLE(cublasLtMatmulDescCreate)
MAKES_HANDLE(cublasLtMatmulPreferenceCreate)
MAKES_HANDLE(cublasLtMatrixLayoutCreate)
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasGetMathMode)
SUCCEEDS(cublasGetPointerMode_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutDestroy)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
MULTIPLIES(cublasDotEx)
MULTIPLIES(cublasDdot_v2)
MULTIPLIES(cublasSdot_v2)
MULTIPLIES(cublasGemmEx)
MULTIPLIES(cublasSgemmEx)
MULTIPLIES(cublasGemmStridedBatchedEx)
MULTIPLIES(cublasLtMatmul)
MULTIPLIES_ANY_TYPE(gemm_v2)
MULTIPLIES_ANY_TYPE(gemv_v2)
MULTIPLIES_ANY_TYPE(gemmStridedBatched)

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *product, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *algorithms, int *found) {
  *found = 1;
  return 0;
}

/* Memory */

int cudaMalloc(void **pointer, size_t size) {
  return posix_memalign(pointer, 512, size) ? cudaErrorMemoryAllocation : cudaSuccess;
}

int cudaFree(void *pointer) {
  free(pointer);
  return cudaSuccess;
}

/* What a dry run reads back is zero, so that sizes which kernels would have computed are harmless. */
int cudaMemcpyAsync(void *to, void *from, size_t size, enum cudaMemcpyKind kind) {
  if (!is_dry) memmove(to, from, size);
  else if (kind == cudaMemcpyDeviceToHost) memset(to, 0, size);
  return cudaSuccess;
}

int cudaMemsetAsync(void *pointer, int value, size_t size) {
  if (!is_dry) memset(pointer, value, size);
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
