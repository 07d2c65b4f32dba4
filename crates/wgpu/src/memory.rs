//! How much of a GPU's memory is free, which only its own API can tell.

#![expect(unsafe_code, reason = "it reaches below wgpu")]

/// What the system lets the GPU keep resident, less what this process has taken.
#[cfg(target_vendor = "apple")]
pub(crate) fn free(adapter: &wgpu::Adapter) -> Option<u64> {
    use objc2_metal::MTLDevice;

    // SAFETY: the handle is only read, and does not outlive the guard.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Metal>() }?;
    let device = adapter.raw_device();
    Some(device.recommendedMaxWorkingSetSize().saturating_sub(device.currentAllocatedSize() as u64))
}

/// What is left of the largest heap on the device. A driver that keeps no budget gives its size.
#[cfg(not(target_vendor = "apple"))]
pub(crate) fn free(adapter: &wgpu::Adapter) -> Option<u64> {
    use ash::vk;

    // SAFETY: the handles are only read, and do not outlive the guard.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let (instance, device) = (adapter.shared_instance(), adapter.raw_physical_device());
    // SAFETY: the device is one of this instance's.
    let memory = unsafe { instance.raw_instance().get_physical_device_memory_properties(device) };
    let heaps = memory.memory_heaps_as_slice().iter().enumerate();
    let local = heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    let (index, heap) = local.max_by_key(|(_, heap)| heap.size)?;
    let capabilities = adapter.physical_device_capabilities();
    if !capabilities.supports_extension(ash::ext::memory_budget::NAME)
        || instance.instance_api_version() < vk::API_VERSION_1_1
    {
        return Some(heap.size);
    }
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut query = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
    // SAFETY: as above, and the version and the extension that the query needs are there.
    unsafe { instance.raw_instance().get_physical_device_memory_properties2(device, &mut query) };
    Some(budget.heap_budget[index].saturating_sub(budget.heap_usage[index]))
}
