// The memory, generators and kernels of the stand-in accelerator: see standin.py.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>
#include <pthread.h>
#include <unistd.h>
#include <atomic>
#include <cstring>
#include <set>
using namespace at;
using std::optional;
constexpr auto DEV = DeviceType::PrivateUse1;
const DispatchKeySet KEYS(DispatchKey::PrivateUse1);
static thread_local DeviceIndex current = 0;
static std::atomic<int64_t> reads{0}, waits{0}, read_bytes{0}, used{0}, peak{0}, poisoned{0};
static std::atomic<bool> handles{false};
static std::mutex thread_lock; static std::set<int64_t> threads;
static void note_thread() {  // torch's own threads for backward work for the one that called it
  char name[16]; pthread_getname_np(pthread_self(), name, sizeof name);
  std::lock_guard<std::mutex> l(thread_lock);
  if (strncmp(name, "pt_autograd", 11)) threads.insert(gettid());
}
static void check() { note_thread(); TORCH_CHECK(!poisoned, "CUDA error: device-side assert triggered (stand-in)"); }

struct Block { void* real; size_t size; char like_an_object[368]; };
static void release(void* p) { auto* b = (Block*)p; used -= b->size; c10::free_cpu(b->real); delete b; }
struct Memory : c10::DeviceAllocator {
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const DataPtr&, c10::Stream) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex i) override {
    note_thread();
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.reserved_bytes[0].current = stats.allocated_bytes[0].current = i == current ? used.load() : 0;
    return stats;
  }
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex) override {}
  DataPtr allocate(size_t n) override {
    note_thread();
    auto* b = new Block{c10::alloc_cpu(n), n, {}};
    if ((used += n) > peak) peak = used.load();
    void* shown = !n ? nullptr : handles ? (void*)b : (void*)((uintptr_t)b->real | 1ull << 55);
    return {shown, b, release, Device(DEV, current)};
  }
  DeleterFnPtr raw_deleter() const override { return nullptr; }
  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false, "copy_data"); }
} static memory;
static void* real(const Storage& s) { return ((Block*)s.data_ptr().get_context())->real; }
static Tensor host(const Tensor& t) {  // the same memory, as a CPU tensor
  if (t.is_cpu()) return t;
  Storage s(Storage::use_byte_size_t(), t.storage().nbytes(), DataPtr(real(t.storage()), kCPU));
  auto h = at::detail::make_tensor<TensorImpl>(std::move(s), DispatchKeySet(DispatchKey::CPU), t.dtype());
  h.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
  h._set_conj(t.is_conj()); h._set_neg(t.is_neg());
  return h;
}
static void grow(const Storage& s, size_t n) {
  DeviceGuard guard(s.device());
  auto fresh = memory.allocate(n);
  if (auto kept = std::min(n, s.nbytes())) memcpy(((Block*)fresh.get_context())->real, real(s), kept);
  s.set_data_ptr_noswap(std::move(fresh)); s.set_nbytes(n);
}

static std::mutex pin_lock; static std::set<const void*> pinned;
static void unpin(void* p) { std::lock_guard<std::mutex> l(pin_lock); pinned.erase(p); c10::free_cpu(p); }
struct Pinned : Allocator {
  DataPtr allocate(size_t n) override {
    void* p = c10::alloc_cpu(n); std::lock_guard<std::mutex> l(pin_lock); pinned.insert(p); return {p, p, unpin, kCPU};
  }
  void copy_data(void* a, const void* b, size_t n) const override { memcpy(a, b, n); }
} static pins;

struct Chance : c10::GeneratorImpl {  // its state has another size than the CPU's, as CUDA's has
  Generator inner = at::detail::createCPUGenerator(c10::detail::getNonDeterministicRandom());
  Chance(DeviceIndex i) : GeneratorImpl(Device(DEV, i), KEYS) {}
  void set_current_seed(uint64_t s) override { inner.set_current_seed(s ^ 0x5eed); }
  uint64_t current_seed() const override { return inner.current_seed() ^ 0x5eed; }
  uint64_t seed() override { inner.seed(); return current_seed(); }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  c10::intrusive_ptr<TensorImpl> get_state() const override {
    auto own = inner.get_state();
    Tensor s = at::detail::empty_cpu({own.numel() + 8}, kByte);
    memset(s.data_ptr(), 0, s.numel()); memcpy(s.data_ptr(), own.data_ptr(), own.numel());
    return s.getIntrusivePtr();
  }
  void set_state(const TensorImpl& s) override {
    at::detail::check_rng_state(s);
    auto own = inner.get_state();
    TORCH_CHECK(s.numel() == own.numel() + 8, "RNG state is wrong size");
    memcpy(own.data_ptr(), s.data(), own.numel()); inner.set_state(own);
  }
  Chance* clone_impl() const override { auto* c = new Chance(device().index()); c->inner = inner.clone(); return c; }
};
struct Hooks : PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 2; }
  DeviceIndex getCurrentDevice() const override { return current; }
  const Generator& getDefaultGenerator(DeviceIndex i) const override {
    static Generator all[] = {make_generator<Chance>(0), make_generator<Chance>(1)};
    return all[i < 0 ? current : i];
  }
  Generator getNewGenerator(DeviceIndex i) const override { return make_generator<Chance>(i); }
  bool isPinnedPtr(const void* p) const override { std::lock_guard<std::mutex> l(pin_lock); return pinned.count(p); }
  Allocator* getPinnedMemoryAllocator() const override { return &pins; }
  void resizePrivateUse1Bytes(const Storage& s, size_t n) const override { grow(s, n); }
} static hooks;
struct Guard : c10::impl::NoOpDeviceGuardImpl<DEV> {
  Device exchangeDevice(Device d) const override { auto old = getDevice(); setDevice(d); return old; }
  Device getDevice() const override { return Device(DEV, current); }
  void setDevice(Device d) const override { TORCH_CHECK(d.index() < 2, "invalid device ordinal"); uncheckedSetDevice(d); }
  void uncheckedSetDevice(Device d) const noexcept override { if (d.index() >= 0) current = d.index(); }
  Stream getStream(Device d) const noexcept override { return Stream(Stream::DEFAULT, d); }
  Stream getDefaultStream(Device d) const override { return Stream(Stream::DEFAULT, d); }
  Stream exchangeStream(Stream s) const noexcept override { return s; }
  DeviceIndex deviceCount() const noexcept override { return 2; }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return check(), true; }
  void synchronizeDevice(const DeviceIndex) const override { check(); waits++; }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);
static bool registered = (SetAllocator(DEV, &memory), RegisterPrivateUse1HooksInterface(&hooks), true);

static Tensor empty_(IntArrayRef size, optional<ScalarType> t, optional<Layout>, optional<Device> d, optional<bool>, optional<MemoryFormat> f) {
  DeviceGuard guard(d.value_or(Device(DEV)));
  return at::detail::empty_generic(size, &memory, KEYS, c10::dtype_or_default(t), f);
}
static Tensor strided_(IntArrayRef size, IntArrayRef stride, optional<ScalarType> t, optional<Layout>, optional<Device> d, optional<bool>) {
  DeviceGuard guard(d.value_or(Device(DEV)));
  return at::detail::empty_strided_generic(size, stride, &memory, KEYS, c10::dtype_or_default(t));
}
static void fit(const Tensor& t) {
  size_t n = at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.itemsize(), t.storage_offset());
  if (t.numel() && n > t.storage().nbytes()) grow(t.storage(), n);
}
static const Tensor& resize_(const Tensor& t, IntArrayRef size, optional<MemoryFormat> f) {
  if (t.sizes() != size) t.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  if (f) t.unsafeGetTensorImpl()->empty_tensor_restride(*f);
  return fit(t), t;
}
static Tensor& set_view(Tensor& t, Storage s, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  TORCH_CHECK(s.device() == t.device(), "Attempted to set the storage of a tensor on another device");
  auto* impl = t.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(s)); impl->set_storage_offset(offset);
  stride.size() == size.size() ? impl->set_sizes_and_strides(size, stride) : impl->set_sizes_contiguous(size);
  return fit(t), t;
}
static thread_local int inside = 0;  // in a fallback, whose own copies are not reads
static Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  check();
  if (to.is_cpu() && !inside) reads += !non_blocking, read_bytes += from.nbytes();
  host(to).copy_(host(from));
  return to;
}
static Tensor copy_and_resize(const Tensor& from, const Tensor& to) { to.resize_(from.sizes()); return copy_from(from, to, false); }
static Scalar item_(const Tensor& t) { check(); reads += !inside; return host(t).item(); }
static std::tuple<Tensor, Tensor> drop(const Tensor& x, double p, optional<bool>) {
  auto mask = at::empty_like(x).bernoulli_(1 - p);
  return {x.mul(mask).mul(1 / (1 - p)), mask.to(kBool)};
}

static void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  check();
  const auto& schema = op.schema();
  size_t count = schema.arguments().size(), base = stack->size() - count;
  bool mixes = schema.name().find("_foreach_copy") != std::string::npos;
  optional<Device> device; const char* stranger = nullptr;
  auto look = [&](const Tensor& t) {
    if (!t.defined() || (t.is_cpu() && !t.dim())) return;
    if (t.is_cpu()) stranger = "cpu"; else if (device && *device != t.device()) stranger = "another"; else device = t.device();
  };
  for (size_t i = 0; i < count; i++) {
    auto& v = (*stack)[base + i];
    if (v.isTensor()) look(v.toTensor()); else if (v.isTensorList()) for (const auto& t : v.toTensorVector()) look(t);
  }
  TORCH_CHECK(mixes || !stranger, "Expected all tensors to be on the same device, but found standin and ", stranger, " in ", schema.name());
  for (size_t i = 0; i < count; i++) if (schema.arguments()[i].name() == "generator") {
    auto& v = (*stack)[base + i];
    Generator g = v.isNone() ? hooks.getDefaultGenerator(device ? device->index() : -1) : v.toGenerator();
    TORCH_CHECK(g.device().type() == DEV, "Expected a 'standin' device type for generator but found 'cpu'");
    v = g.get<Chance>()->inner;
  }
  if (schema.name() == "aten::native_batch_norm") for (size_t i : {3, 4}) {  // it writes to these without saying so
    auto& v = (*stack)[base + i];
    if (v.isTensor() && v.toTensor().defined()) v = host(v.toTensor());
  }
  inside++;
  try { at::native::cpu_fallback(op, stack); } catch (...) { inside--; throw; }
  inside--;
}
TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>()); }
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty_); m.impl("empty_strided", strided_); m.impl("resize_", resize_);
  m.impl("_copy_from", copy_from); m.impl("_copy_from_and_resize", copy_and_resize); m.impl("_local_scalar_dense", item_);
  m.impl("as_strided", native::as_strided_tensorimpl); m.impl("view", native::view); m.impl("unfold", native::unfold);
  m.impl("_reshape_alias", native::_reshape_alias); m.impl("native_dropout", drop);
  m.impl("view_as_real", native::view_as_real); m.impl("view_as_complex", native::view_as_complex);
  m.impl("set_.source_Storage_storage_offset", set_view);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(native::set_));
  m.impl("set_.source_Tensor", native::set_tensor_);
}
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  KERNEL_PRIVATEUSEONE(linear, lower_precision_fp) KERNEL_PRIVATEUSEONE(conv2d, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(cross_entropy_loss, fp32)
}
TORCH_LIBRARY(standin, m) {
  m.def("counts", []() { return std::vector<int64_t>{reads.exchange(0), waits.exchange(0), read_bytes.exchange(0), used, peak.exchange(used)}; });
  m.def("generator", [](int64_t i) -> Generator { return hooks.getDefaultGenerator(i); });
  m.def("threads", []() {
    std::lock_guard<std::mutex> l(thread_lock);
    std::vector<int64_t> found(threads.begin(), threads.end());
    return threads.clear(), found;
  });
  m.def("hide_addresses", [](bool on) { handles = on; });
  m.def("poison", [](bool on) { poisoned = on; });
  m.def("current", [](int64_t i) -> int64_t { if (i >= 0) current = i; return current; });
}
