// Reorders elements.
// uses: columns

var<storage> order: array<u32>;

fn write(token: u32, column: u32) { store(token, column, input[token * p.input_stride + order[p.order_at + column]]); }
