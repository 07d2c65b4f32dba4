// The entry point, and reductions over the workgroup, for a device that has no subgroups.

var<workgroup> partials: array<u32, THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) block: vec3u, @builtin(local_invocation_index) index: u32) {
  thread = index;
  run(block + vec3u(0u, p.skipped, 0u));
}

fn combined(a: u32, b: u32, adds: bool) -> u32 {
  return select(max(a, b), bitcast<u32>(bitcast<f32>(a) + bitcast<f32>(b)), adds);
}

fn reduce(own: u32, adds: bool) -> u32 {
  workgroupBarrier();
  partials[thread] = own;
  workgroupBarrier();
  if thread < 16u {
    for (var i = thread + 16u; i < THREADS; i += 16u) {
      partials[thread] = combined(partials[thread], partials[i], adds);
    }
  }
  workgroupBarrier();
  var all = 0u;
  for (var i = 0u; i < 16u; i++) { all = combined(all, partials[i], adds); }
  return all;
}

// Every thread calls these, and gets the same bits.
fn sum_all(own: f32) -> f32 { return bitcast<f32>(reduce(bitcast<u32>(own), true)); }
fn max_all(own: u32) -> u32 { return reduce(own, false); }
