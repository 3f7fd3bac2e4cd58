// MIG, from the migs file: "UUID PARENT GI CI SLICES" a line. A GPU that is some line's parent is in MIG mode.
// A compute instance fills its GPU instance, so the handles of both are that of the MIG device.
#include <string.h>

#include "standin.h"

// The profiles of 1 to 4 slices have the numbers 0 to 3, for both kinds of instance.
enum { PROFILES = 4, MAX_DEVICES = 7, MEMORY_SLICES = 8 };

static unsigned memory_slices(unsigned slices) { return slices == 3 ? 4 : slices; }

unsigned long long mig_mib(unsigned slices) { return GPU_MIB / MEMORY_SLICES * memory_slices(slices); }

bool find_mig(const char *uuid, struct gpu *mig) {
  FILE *file = open_state("migs");
  bool found = false;
  while (!found && next_mig(file, mig)) found = strcmp(uuid, mig->uuid) == 0;
  if (file) fclose(file);
  return found;
}

static bool find_child(const struct gpu *parent, unsigned index, struct gpu *mig) {
  FILE *file = open_state("migs");
  bool found = false;
  while (!found && next_mig(file, mig)) found = strcmp(parent->uuid, mig->parent) == 0 && index-- == 0;
  if (file) fclose(file);
  return found;
}

static nvmlDevice_t parent_of(const struct gpu *mig) {
  struct gpu parent = {0};
  strcpy(parent.uuid, mig->parent);
  return handle_of(&parent);
}

// A GPU's instances lie one after another, in the order of their lines. The DRA driver names a device by its placement.
static nvmlGpuInstancePlacement_t placement_of(const struct gpu *mig) {
  nvmlGpuInstancePlacement_t placement = {.size = memory_slices(mig->slices)};
  FILE *file = open_state("migs");
  for (struct gpu other; next_mig(file, &other) && strcmp(other.uuid, mig->uuid) != 0;) {
    if (strcmp(other.parent, mig->parent) == 0) placement.start += memory_slices(other.slices);
  }
  if (file) fclose(file);
  return placement;
}

// Like ENTER_DEVICE, for the handle of a MIG device or of one of its instances.
#define ENTER_MIG(any)                                \
  ENTER_DEVICE(((nvmlDevice_t){(void *)any.handle})); \
  if (!*gpu.parent) return NVML_ERROR_NOT_SUPPORTED

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending) {
  ENTER_DEVICE(device);
  struct gpu mig;
  *current = *pending = find_child(&gpu, 0, &mig) ? NVML_DEVICE_MIG_ENABLE : NVML_DEVICE_MIG_DISABLE;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned *count) {
  ENTER_DEVICE(device);
  *count = MAX_DEVICES;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned index, nvmlDevice_t *handle) {
  ENTER_DEVICE(device);
  struct gpu mig;
  if (!find_child(&gpu, index, &mig)) return NVML_ERROR_NOT_FOUND;
  *handle = handle_of(&mig);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceIsMigDeviceHandle(nvmlDevice_t device, unsigned *is_mig) {
  ENTER_DEVICE(device);
  *is_mig = *gpu.parent != '\0';
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvmlDevice_t device, nvmlDevice_t *parent) {
  ENTER_MIG(device);
  *parent = parent_of(&gpu);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t device, unsigned *id) {
  ENTER_MIG(device);
  *id = gpu.gpu_instance;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeInstanceId(nvmlDevice_t device, unsigned *id) {
  ENTER_MIG(device);
  *id = gpu.compute_instance;
  return NVML_SUCCESS;
}

// The device plugin and the DRA driver use the calls below to learn a MIG device's profile, which names its resource.

nvmlReturn_t nvmlDeviceGetAttributes_v2(nvmlDevice_t device, nvmlDeviceAttributes_t *attributes) {
  ENTER_MIG(device);
  *attributes = (nvmlDeviceAttributes_t){
      .gpuInstanceSliceCount = gpu.slices, .computeInstanceSliceCount = gpu.slices, .memorySizeMB = mig_mib(gpu.slices)};
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceProfileInfo(nvmlDevice_t device, unsigned profile,
                                                 nvmlGpuInstanceProfileInfo_t *info) {
  ENTER_DEVICE(device);
  if (profile >= PROFILES) return NVML_ERROR_NOT_SUPPORTED;
  *info = (nvmlGpuInstanceProfileInfo_t){.id = profile, .sliceCount = profile + 1, .memorySizeMB = mig_mib(profile + 1)};
  return NVML_SUCCESS;
}

// Without an array, this only counts.
nvmlReturn_t nvmlDeviceGetGpuInstancePossiblePlacements_v2(nvmlDevice_t device, unsigned profile,
                                                           nvmlGpuInstancePlacement_t *placements, unsigned *count) {
  ENTER_DEVICE(device);
  if (profile >= PROFILES) return NVML_ERROR_NOT_SUPPORTED;
  unsigned size = memory_slices(profile + 1);
  *count = size == 1 ? MAX_DEVICES : MEMORY_SLICES / size;
  for (unsigned i = 0; placements && i < *count; i++) placements[i] = (nvmlGpuInstancePlacement_t){i * size, size};
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceById(nvmlDevice_t device, unsigned id, nvmlGpuInstance_t *instance) {
  ENTER_DEVICE(device);
  struct gpu mig;
  for (unsigned index = 0; find_child(&gpu, index, &mig); index++) {
    if (mig.gpu_instance != id) continue;
    *instance = (nvmlGpuInstance_t){(void *)handle_of(&mig).handle};
    return NVML_SUCCESS;
  }
  return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlGpuInstanceGetInfo(nvmlGpuInstance_t instance, nvmlGpuInstanceInfo_t *info) {
  ENTER_MIG(instance);
  *info = (nvmlGpuInstanceInfo_t){
      .device = parent_of(&gpu), .id = gpu.gpu_instance, .profileId = gpu.slices - 1, .placement = placement_of(&gpu)};
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpuInstanceGetComputeInstanceProfileInfo(nvmlGpuInstance_t instance, unsigned profile, unsigned engine,
                                                          nvmlComputeInstanceProfileInfo_t *info) {
  ENTER_MIG(instance);
  if (profile >= gpu.slices) return NVML_ERROR_NOT_SUPPORTED;
  *info = (nvmlComputeInstanceProfileInfo_t){.id = profile, .sliceCount = profile + 1};
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpuInstanceGetComputeInstanceById(nvmlGpuInstance_t instance, unsigned id,
                                                   nvmlComputeInstance_t *compute) {
  ENTER_MIG(instance);
  if (id != gpu.compute_instance) return NVML_ERROR_NOT_FOUND;
  *compute = (nvmlComputeInstance_t){(void *)instance.handle};
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlComputeInstanceGetInfo_v2(nvmlComputeInstance_t compute, nvmlComputeInstanceInfo_t *info) {
  ENTER_MIG(compute);
  *info = (nvmlComputeInstanceInfo_t){.device = parent_of(&gpu),
                                      .gpuInstance = {(void *)compute.handle},
                                      .id = gpu.compute_instance,
                                      .profileId = gpu.slices - 1};
  return NVML_SUCCESS;
}
