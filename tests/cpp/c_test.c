/* The header is valid C, and numbers that only C can put in an enum are refused. */
#include <stdio.h>
#include <string.h>

#include "fourge/fourge.h"

enum { kColumns = 16, kNotAnEnum = -12345 };

static int refuses(const fourge_context* context, const fourge_linear_args* args, const char* words) {
  if (fourge_linear(context, args) == FOURGE_INVALID_ARGUMENT && strstr(fourge_last_error(), words)) return 1;
  printf("expected an error with '%s'; the last one is '%s'\n", words, fourge_last_error());
  return 0;
}

int main(void) {
  static _Alignas(FOURGE_WORKSPACE_ALIGNMENT) char workspace[1024];
  static uint8_t scales[512] = {0x38};
  uint8_t codes[kColumns / 2] = {0x72}; /* 1 and 6 */
  float x[kColumns] = {1, 2};
  float y = -1;

  const fourge_context context = {FOURGE_CPU, 0, NULL, workspace, sizeof(workspace), NULL};
  fourge_linear_args good = fourge_linear_defaults();
  good.x = fourge_matrix(FOURGE_FP32, 1, kColumns, x);
  good.w = fourge_matrix(FOURGE_NVFP4, 1, kColumns, codes);
  good.w.scales = scales;
  good.out.tensor = fourge_matrix(FOURGE_FP32, 1, 1, &y);

  fourge_linear_args bad[] = {good, good, good, good, good, good};
  fourge_norm_args bad_norm = fourge_norm_defaults((fourge_norm_kind)kNotAnEnum);
  bad[0].activation = (fourge_activation)kNotAnEnum;
  bad[1].precision = (fourge_precision)kNotAnEnum;
  bad[2].x.type = (fourge_type)kNotAnEnum;
  bad[3].bias.type = (fourge_type)kNotAnEnum;
  bad[4].w.global_scope = (fourge_scope)kNotAnEnum;
  bad[5].out.tensor.type = FOURGE_FP8;
  bad[5].out.rounding = (fourge_type)kNotAnEnum;
  const int refused = refuses(&context, &bad[0], "activation is -12345") &&
                      refuses(&context, &bad[1], "precision is -12345") &&
                      refuses(&context, &bad[2], "x.type is -12345") &&
                      refuses(&context, &bad[3], "bias.type is -12345") &&
                      refuses(&context, &bad[4], "w.global_scope is -12345") &&
                      refuses(&context, &bad[5], "out.rounding is -12345") &&
                      fourge_norm(&context, &bad_norm) == FOURGE_INVALID_ARGUMENT &&
                      strstr(fourge_last_error(), "kind is -12345");
  const int untouched = y == -1;
  const int recovered = fourge_linear(&context, &good) == FOURGE_OK && y == 13;
  printf("refused %d, wrote nothing %d, next call works %d\n", refused, untouched, recovered);
  return !(refused && untouched && recovered);
}
