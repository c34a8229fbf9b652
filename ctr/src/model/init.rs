//! Initial weights, which depend on the seed and the widths alone.

use rowferry_kernels::mix64;

/// One stream fills a network's layers in order.
pub struct SplitMix64(pub u64);

impl SplitMix64 {
    /// Weights as `[inputs, outputs]` and then a bias, all uniform in ±1/√inputs, as in `torch.nn.Linear`.
    pub fn linear(&mut self, inputs: usize, outputs: usize) -> Vec<f32> {
        let bound = 1.0 / (inputs as f32).sqrt();
        (0..(inputs + 1) * outputs).map(|_| bound * self.next_signed()).collect()
    }

    fn next_bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        mix64(self.0)
    }

    /// The top 24 bits, mapped exactly onto [-1, 1).
    fn next_signed(&mut self) -> f32 {
        (self.next_bits() >> 40) as f32 / (1 << 23) as f32 - 1.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stream_is_the_published_splitmix64() {
        let mut stream = SplitMix64(1234567);
        let expected = [6457827717110365317, 3203168211198807973, 9817491932198370423];
        assert_eq!(expected.map(|_| stream.next_bits()), expected);
    }

    #[test]
    fn each_layer_is_uniform_within_the_bound_of_its_inputs() {
        let mut stream = SplitMix64(7);
        let layers = [stream.linear(400, 100), stream.linear(100, 100)];
        for (layer, (size, bound)) in layers.iter().zip([(40_100, 0.05), (10_100, 0.1)]) {
            assert_eq!(layer.len(), size);
            assert!(layer.iter().all(|value| value.abs() <= bound));
            for quarter in [-1.0, -0.5, 0.0, 0.5] {
                let range = quarter * bound..(quarter + 0.5) * bound;
                let count = layer.iter().filter(|&value| range.contains(value)).count();
                assert!((count as f32 / size as f32 - 0.25).abs() < 0.02, "{count} in {range:?}");
            }
        }
        assert_ne!(layers[0], SplitMix64(8).linear(400, 100));
    }
}
