// Scales and shifts the bytes of patches.
// uses: columns

var<storage> bytes: array<u32>;

fn write(token: u32, column: u32) {
  let index = token * p.width + column;
  let level = f32(extractBits(bytes[index / 4u], index % 4u * 8u, 8u));
  store(token, column, fma(level, constants[p.scales_at + column % 3u], constants[p.shifts_at + column % 3u]));
}
