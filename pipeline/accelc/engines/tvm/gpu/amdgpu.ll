; What TVM's generator for Radeons lacks. It is linked into each kernel in the place of ROCm's device libraries.

define linkonce_odr float @settled(float %value) {
  %same = call float asm sideeffect "", "=v,0"(float %value)
  ret float %same
}

define linkonce_odr void @workgroup_barrier() convergent {
  fence syncscope("workgroup") release, !mmra !0
  call void @llvm.amdgcn.s.barrier()
  fence syncscope("workgroup") acquire, !mmra !0
  ret void
}

; The fences cover only shared memory. Without this, each barrier also empties the first-level cache.
!0 = !{!"amdgpu-synchronize-as", !"local"}

; LLVM 22 would write version 6, which older ROCm refuses.
!llvm.module.flags = !{!1}
!1 = !{i32 1, !"amdhsa_code_object_version", i32 500}
