// Elementary functions to about fp32 precision. NaN passes through all of them.

// 2^x for |x| <= 1/2, by its Taylor series.
inline Vec exp2_near_zero(Vec x) {
  const Vec high = ((1.5403530e-4f * x + 1.3333558e-3f) * x + 9.6181291e-3f) * x + 5.5504109e-2f;
  return ((high * x + 2.4022651e-1f) * x + 6.9314718e-1f) * x + 1.0f;
}

inline Vec exp2(Vec x) {
#if TWINKLE_LANES == 16
  constexpr int kNearest = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
  return _mm512_scalef_ps(exp2_near_zero(_mm512_reduce_ps(x, kNearest)), _mm512_roundscale_ps(x, kNearest));
#else
  // The limits become the exponent fields of zero and of infinity.
  x = max(splat(-127.0f), x);
  x = x > 128.0f ? splat(128.0f) : x;
  constexpr float kRoundToBiasedExponent = 0x1.8p23f + 127;
  const Vec rounded = x + kRoundToBiasedExponent;
  return exp2_near_zero(x - (rounded - kRoundToBiasedExponent)) * (Vec)((BitsVec)rounded << 23);
#endif
}

inline Vec exp(Vec x) { return exp2(x * kLog2E); }

inline Vec abs(Vec x) { return (Vec)((BitsVec)x & 0x7fffffff); }

inline Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp2(x * -kLog2E)); }

inline Vec tanh(Vec x) {
  // The closed form cancels near zero, where the series takes over.
  const Vec square = x * x;
  const Vec series = (((62.0f / 2835 * square - 17.0f / 315) * square + 2.0f / 15) * square - 1.0f / 3) * square;
  return square < 0.09f ? series * x + x : 2.0f * sigmoid(2.0f * x) - 1.0f;
}

// The standard normal's distribution function, given `bell` = exp(-x^2 / 2). Abramowitz and Stegun, formula 26.2.17.
inline Vec normal_cdf(Vec x, Vec bell) {
  const Vec t = 1.0f / (1.0f + 0.2316419f * abs(x));
  const Vec series =
      ((((1.330274429f * t - 1.821255978f) * t + 1.781477937f) * t - 0.356563782f) * t + 0.31938153f) * t;
  const Vec tail = 0.39894228f * bell * series;
  return x < 0.0f ? tail : 1.0f - tail;
}
