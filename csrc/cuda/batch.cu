// assemble_batch: a block writes one chunk of one sample, 16 bytes a thread at a time.
#include "packet.cuh"

namespace clk {
namespace {

template <int Width>
__global__ void __launch_bounds__(kMostThreads)
    batch_kernel(const __grid_constant__ Assembly task, const uint32_t chunks, const int32_t chunk) {
  const int64_t sample = task.begin + blockIdx.x / chunks;
  const int64_t begin = int64_t(blockIdx.x % chunks) * chunk, size = task.size();
  const ImageSource& source = task.source_of(sample);
  const uint8_t* image = task.image_of(source, sample);
  const Crop crop = task.crop_of(sample);
  const Dtype dtype = Width == 4 ? Dtype::kFloat32 : task.dtype;
  char* out = task.out + sample * size * width_of(dtype);
  // The output's dimensions from the innermost: channel, x, y or else x, y, channel.
  const uint32_t inner = task.channels_last ? task.channels : task.width;
  const uint32_t middle = task.channels_last ? task.width : task.height;
  const bool aligned = reinterpret_cast<uintptr_t>(out) % 16 == 0;
  for_each_packet<Width>(begin, lesser(begin + chunk, size), aligned, [&](int64_t index, bool whole, int count) {
    uint32_t i = uint32_t(index) % inner, j = uint32_t(index) / inner % middle;
    uint32_t k = uint32_t(index) / inner / middle;
    Packet<Width> packet{};
    CLK_UNROLL
    for (int lane = 0; lane < Width; ++lane) {
      if (lane >= count) continue;
      const int c = task.channels_last ? i : k, across = task.channels_last ? j : i;
      const int64_t y = int64_t(task.channels_last ? k : j) + crop.down;
      const int64_t x = int64_t(crop.flipped ? task.width - 1 - across : across) + crop.across;
      float value = image ? 0.0f : NAN;
      if (image && 0 <= y && y < task.height && 0 <= x && x < task.width)
        value = image[c * source.channel_stride + y * source.row_stride + x * source.column_stride] / 255.0f;
      if (task.mean) value -= task.mean[c];
      if (task.spread) value /= task.spread[c];
      packet.set(lane, value, dtype);
      if (++i == inner) {
        i = 0;
        if (++j == middle) j = 0, ++k;
      }
    }
    packet.store(out + index * width_of(dtype), dtype, whole, count);
  });
}

}  // namespace

void assemble_batch(const std::vector<SourceArgument>& sources, const AssemblyArgument& argument,
                    const Launch& launch) {
  const int32_t chunk = std::get<3>(launch);
  uint64_t* rng = for_each_assembly(sources, argument, [&](const Assembly& task) {
    const int64_t chunks = (int64_t(task.size()) + chunk - 1) / chunk;
    const int64_t blocks = chunks * (task.end - task.begin);
    if (blocks > INT32_MAX) throw std::length_error("too many chunks for one launch");
    start(task.dtype == Dtype::kFloat32 ? batch_kernel<4> : batch_kernel<8>, launch, int(blocks),
          threads_of(launch), task, uint32_t(chunks), chunk);
  });
  if (rng) advance(rng + 1, 1, launch);
}

}  // namespace clk
