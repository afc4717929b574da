; What TVM's generator for Radeons lacks. It is linked into each kernel in the place of ROCm's device libraries.

define linkonce_odr float @settled(float %value) {
  %same = call float asm sideeffect "", "=v,0"(float %value)
  ret float %same
}

define linkonce_odr void @workgroup_barrier() convergent {
  fence syncscope("workgroup") release, !mmra !0
  call void @llvm.amdgcn.s.barrier() noduplicate ; unrolled steps would mingle, and run out of registers
  fence syncscope("workgroup") acquire, !mmra !0
  ret void
}

define linkonce_odr i32 @lower_halves(i32 %first, i32 %second) {
  %word = call i32 @llvm.amdgcn.perm(i32 %second, i32 %first, i32 u0x05040100)
  ret i32 %word
}

define linkonce_odr i32 @upper_halves(i32 %first, i32 %second) {
  %word = call i32 @llvm.amdgcn.perm(i32 %second, i32 %first, i32 u0x07060302)
  ret i32 %word
}

; matrix_units.py says which lane holds what.
define linkonce_odr void @wmma_rdna3(ptr addrspace(5) %sums, ptr addrspace(5) %left, ptr addrspace(5) %right) convergent {
  %a = load <16 x half>, ptr addrspace(5) %right, align 4
  %b = load <16 x half>, ptr addrspace(5) %left, align 4
  %c = load <8 x float>, ptr addrspace(5) %sums, align 4
  %d = call <8 x float> @llvm.amdgcn.wmma.f32.16x16x16.f16.v8f32.v16f16(<16 x half> %a, <16 x half> %b, <8 x float> %c)
  store <8 x float> %d, ptr addrspace(5) %sums, align 4
  ret void
}

define linkonce_odr void @wmma_rdna4(ptr addrspace(5) %sums, ptr addrspace(5) %left, ptr addrspace(5) %right) convergent {
  %a = load <8 x half>, ptr addrspace(5) %right, align 4
  %b = load <8 x half>, ptr addrspace(5) %left, align 4
  %c = load <8 x float>, ptr addrspace(5) %sums, align 4
  %d = call <8 x float> @llvm.amdgcn.wmma.f32.16x16x16.f16.v8f32.v8f16(<8 x half> %a, <8 x half> %b, <8 x float> %c)
  store <8 x float> %d, ptr addrspace(5) %sums, align 4
  ret void
}

; The fences cover only shared memory, which is all that a kernel's threads talk through. Without this, each barrier
; also empties the first-level cache. RDNA 4 needs LLVM 22 for it: earlier ones leave the wait out.
!0 = !{!"amdgpu-synchronize-as", !"local"}

; LLVM 22 would write version 6, which older ROCm refuses.
!llvm.module.flags = !{!1}
!1 = !{i32 1, !"amdhsa_code_object_version", i32 500}
