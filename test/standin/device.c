// The calls that find a GPU and describe it.
#include <string.h>
#include <strings.h>

#include "standin.h"

// Finds the GPU or MIG device with this UUID or, without one, the GPU with this index.
static bool find(const char *uuid, unsigned index, struct gpu *gpu) {
  FILE *file = open_state("gpus");
  unsigned count = 0;
  bool found = false;
  while (!found && next_gpu(file, &count, gpu)) found = uuid ? strcmp(uuid, gpu->uuid) == 0 : index == gpu->index;
  if (file) fclose(file);
  return found || (uuid && find_mig(uuid, gpu));
}

nvmlReturn_t enter_device(const char *function, nvmlDevice_t device, struct gpu *gpu) {
  const char *uuid = (const char *)device.handle;
  TRY(enter(function));
  if (!uuid) return NVML_ERROR_INVALID_ARGUMENT;
  TRY(fault(function, uuid));
  if (!find(uuid, 0, gpu)) return NVML_ERROR_GPU_IS_LOST;
  return *gpu->parent ? fault(function, gpu->parent) : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
  TRY(enter(__func__));
  FILE *file = open_state("gpus");
  if (!file) return NVML_ERROR_DRIVER_NOT_LOADED;
  struct gpu gpu;
  for (*count = 0; next_gpu(file, count, &gpu);) continue;
  fclose(file);
  return NVML_SUCCESS;
}

static nvmlReturn_t get_handle(const char *function, const char *uuid, unsigned index, nvmlDevice_t *device) {
  struct gpu gpu;
  TRY(enter(function));
  if (!find(uuid, index, &gpu)) return uuid ? NVML_ERROR_NOT_FOUND : NVML_ERROR_INVALID_ARGUMENT;
  TRY(fault(function, gpu.uuid));
  *device = handle_of(&gpu);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
  return get_handle(__func__, NULL, index, device);
}

// As nvml.h says, this fails if any GPU is lost, while the lookups by index and by bus ID fail only for that GPU.
nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device) {
  TRY(any_lost(__func__));
  return get_handle(__func__, uuid, 0, device);
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, nvmlDevice_t *device) {
  struct gpu gpu;
  for (unsigned index = 0; find(NULL, index, &gpu); index++) {
    if (strcasecmp(bus_id, gpu.bus_id) == 0) return get_handle(__func__, NULL, index, device);
  }
  TRY(enter(__func__));
  return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned size) {
  ENTER_DEVICE(device);
  return copy_string(uuid, size, gpu.uuid);
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned size) {
  ENTER_DEVICE(device);
  return copy_string(name, size, gpu.name);
}

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t device, unsigned *index) {
  ENTER_DEVICE(device);
  if (*gpu.parent) return NVML_ERROR_NOT_SUPPORTED;
  *index = gpu.index;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t device, unsigned *minor) {
  ENTER_DEVICE(device);
  if (*gpu.parent) return NVML_ERROR_NOT_SUPPORTED;
  *minor = gpu.minor;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci) {
  ENTER_DEVICE(device);
  if (*gpu.parent) return NVML_ERROR_NOT_SUPPORTED;
  *pci = (nvmlPciInfo_t){0};
  if (sscanf(gpu.bus_id, "%x:%x:%x", &pci->domain, &pci->bus, &pci->device) != 3) return NVML_ERROR_UNKNOWN;
  snprintf(pci->busId, sizeof pci->busId, "%08X:%02X:%02X.0", pci->domain, pci->bus, pci->device);
  snprintf(pci->busIdLegacy, sizeof pci->busIdLegacy, "%04X:%02X:%02X.0", pci->domain, pci->bus, pci->device);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPersistenceMode(nvmlDevice_t device, nvmlEnableState_t *mode) {
  ENTER_DEVICE(device);
  if (*gpu.parent) return NVML_ERROR_NOT_SUPPORTED;
  *mode = has_line("persistence-off", gpu.uuid) ? NVML_FEATURE_DISABLED : NVML_FEATURE_ENABLED;
  return NVML_SUCCESS;
}

// The calls below give the same answer for every GPU: a card of compute capability 9.0.

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int *major, int *minor) {
  ENTER_DEVICE(device);
  *major = 9;
  *minor = 0;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetArchitecture(nvmlDevice_t device, nvmlDeviceArchitecture_t *architecture) {
  ENTER_DEVICE(device);
  *architecture = NVML_DEVICE_ARCH_HOPPER;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetBrand(nvmlDevice_t device, nvmlBrandType_t *brand) {
  ENTER_DEVICE(device);
  *brand = NVML_BRAND_NVIDIA;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTopologyCommonAncestor(nvmlDevice_t device, nvmlDevice_t other,
                                                 nvmlGpuTopologyLevel_t *level) {
  ENTER_DEVICE(device);
  *level = NVML_TOPOLOGY_SYSTEM;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetSupportedEventTypes(nvmlDevice_t device, unsigned long long *types) {
  ENTER_DEVICE(device);
  *types = nvmlEventTypeXidCriticalError | nvmlEventTypeSingleBitEccError | nvmlEventTypeDoubleBitEccError;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types, nvmlEventSet_t set) {
  ENTER_DEVICE(device);
  return NVML_SUCCESS;
}
