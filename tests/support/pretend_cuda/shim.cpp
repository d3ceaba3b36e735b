// All that a CPU build of PyTorch lacks to let tensors say "cuda", autograd included.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace at {
using namespace c10;

struct PretendGuard : c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA> {
  static Device one() { return Device(c10::DeviceType::CUDA, 0); }
  Device getDevice() const override { return one(); }
  Device exchangeDevice(Device) const override { return one(); }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, one()); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, PretendGuard);

struct PretendHooks : CUDAHooksInterface {
  void init() const override {}
  bool hasPrimaryContext(DeviceIndex) const override { return false; }
};

// These two are found before PyTorch's own, since this library is loaded first.
namespace detail {
const CUDAHooksInterface& getCUDAHooks() {
  static auto* hooks = new PretendHooks;
  return *hooks;
}
}  // namespace detail

namespace accelerator {
std::optional<c10::DeviceType> getAccelerator(bool) { return c10::DeviceType::CUDA; }
}  // namespace accelerator

}  // namespace at
