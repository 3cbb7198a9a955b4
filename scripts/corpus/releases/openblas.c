/* Solves and factors fixed matrices with OpenBLAS, and prints the results exactly. */
#include <stdio.h>

enum { N = 70, WORK = 20 * N };
void scipy_dgemm_(), scipy_sgemm_(), scipy_zgemm_(), scipy_dgesv_(), scipy_dsyev_(), scipy_dgesvd_();

static double a[2 * N * N], b[2 * N * N], c[2 * N * N], values[N], work[WORK];
static float small[N * N], product[N * N];

static void refill(void)
{
    unsigned state = 1;
    for (int i = 0; i < 2 * N * N; i++) {
        a[i] = (state = state * 1664525 + 1013904223) / 4e9;
        b[i] = small[i / 2] = (state = state * 1664525 + 1013904223) / 4e9;
    }
}

static void show(const char *name, const double *numbers)
{
    for (int i = 0; i < N; i++)
        printf("%s %a\n", name, numbers[i]);
    refill();
}

int main(void)
{
    int n = N, size = WORK, pivots[N], solved, diagonal, singular;
    double one[2] = {1, 0}, zero[2] = {0, 0};
    float small_one = 1, small_zero = 0;

    refill();
    scipy_sgemm_("N", "T", &n, &n, &n, &small_one, small, &n, small, &n, &small_zero, product, &n);
    printf("sgemm %a\n", product[N * N - 1]);
    scipy_dgemm_("T", "N", &n, &n, &n, one, a, &n, b, &n, zero, c, &n);
    show("dgemm", c);
    scipy_zgemm_("C", "N", &n, &n, &n, one, a, &n, b, &n, zero, c, &n);
    show("zgemm", c);
    scipy_dgesv_(&n, &n, a, &n, pivots, b, &n, &solved);
    show("dgesv", b);
    scipy_dsyev_("V", "U", &n, a, &n, values, work, &size, &diagonal, 1L, 1L);
    show("dsyev", values);
    scipy_dgesvd_("A", "A", &n, &n, a, &n, values, b, &n, c, &n, work, &size, &singular, 1L, 1L);
    show("dgesvd", values);
    return solved || diagonal || singular;
}
