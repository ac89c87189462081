from tokenweir.apis.shapes import Assembler as Assembler
