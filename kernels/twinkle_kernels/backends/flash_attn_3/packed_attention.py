from flash_attn_interface import flash_attn_varlen_func

from twinkle_kernels.backends.flash import flash_attn_attend

attend = flash_attn_attend(flash_attn_varlen_func)
